defaults: [default, /mixture@_here_: paper, _self_]
