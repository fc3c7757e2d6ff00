defaults: [lm_eval, _self_]

name: hellaswag
