defaults: [lm_eval, _self_]

name: triviaqa
