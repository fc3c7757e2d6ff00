defaults: [lm_eval, _self_]

name: commonsense_qa
