defaults:
  - command
  - engine
  - model: base # with no path: the newest finished training run, else the published 1.7B D8 checkpoint
  - decode: null # the fastest lossless mode that the model supports
  - task: embedded
  - _self_

limit: null # only the first items
max_new_tokens: null # null keeps the task's own cap
data_dir: null # local copies of the task's files; null fetches them
out: runs/eval/${now:%Y-%m-%d_%H-%M-%S.%f}

hydra:
  help:
    header: Score a model on a task, and measure how fast it decodes.
