defaults: [lm_eval, _self_]

name: truthfulqa_mc2
