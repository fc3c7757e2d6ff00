defaults: [lm_eval, _self_]

name: arc_challenge
