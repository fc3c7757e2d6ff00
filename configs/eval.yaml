defaults:
  - command
  - engine
  - model: base
  - decode: null # the fastest lossless mode that the model supports
  - task: embedded
  - logger: wandb
  - _self_
  - experiment: null

limit: null # only the first items
max_new_tokens: null # null keeps the task's own cap
data_dir: null # local copies of the task's files; null fetches them
# More gives the same answers sooner, but speeds that compare only with the same batch size.
batch_size: null # null is 1 for the five tasks and `embedded`, whose speed is a result, and a large batch for others
seed: 0 # for sampling
score: true # false only generates; bitmtp-score does the rest, on any machine
out: runs/eval/${now:%Y-%m-%d_%H-%M-%S.%f}

hydra:
  help:
    header: Score a model on a task, and measure how fast it decodes.
