# Every rank holds the whole model, and gradients are averaged once a step.
defaults: [default, _self_]

strategy: ddp
