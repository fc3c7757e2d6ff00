defaults:
  - command
  - engine
  - model: base
  - decode: null # null is the fastest lossless mode that the model supports
  - task: embedded
  - logger: wandb
  - _self_
  - experiment: null

limit: null # evaluate only this many items, from the start of the task
max_new_tokens: null # null keeps the task's own limit
data_dir: null # a folder with the task's files; null downloads them
# A larger batch gives the same answers sooner, but speeds are comparable only at the same batch size.
batch_size: null # null is 1 for the paper's five tasks and `embedded`, which are timed, and a large batch for others
seed: 0 # for sampling
score: true # false only generates; bitmtp-score can then score the replies on any machine
out: runs/eval/${now:%Y-%m-%d_%H-%M-%S.%f}

hydra:
  help:
    header: Score a model on a task, and measure how fast it decodes.
