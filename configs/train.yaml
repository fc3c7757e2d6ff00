defaults:
  - command
  - model: tiny
  - data: default
  - objective: mtp
  - trainer: default
  - callbacks: null # or one of the ready-made ones, or a list of them
  - logger: wandb
  - _self_
  - experiment: null

callbacks: {} # +callbacks.NAME._target_=CLASS adds any Lightning callback or profiler
device: null # cpu, cuda or cuda:N; null takes a GPU if there is one
seed: 0
dry_run: false # true checks and tokenises the data, shows an example of each corpus, and trains nothing
out: ${new_out} # left so, the newest unfinished run beside it with these settings is resumed instead
new_out: runs/train/${now:%Y-%m-%d_%H-%M-%S.%f}

hydra:
  help:
    header: Train a ternary model to draft several tokens at once.
