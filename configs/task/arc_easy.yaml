defaults: [lm_eval, _self_]

name: arc_easy
