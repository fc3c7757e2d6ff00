# Self-distillation: teaches a model to draft its own output while keeping it close to the original.
defaults: [mtp, _self_]

name: distill
regenerate: 1024 # the starting model rewrites each reply, with up to this many tokens; 0 keeps the data's replies
hold: 1 # weight of the next-token KL divergence from the frozen starting model; 0 uses cross-entropy on the text
sharpness: 2 # mask tokens learn the model's own next-token distribution, raised to this power; null uses the text
reach: true # weight each mask token's loss by the chance that the drafts before it are accepted
