defaults:
  - command
  - model: tiny
  - data: default
  - objective: mtp
  - trainer: default
  - callbacks: null # a config from callbacks/, or a list of them
  - logger: wandb
  - _self_
  - experiment: null

callbacks: {} # +callbacks.NAME._target_=CLASS adds any Lightning callback or profiler
device: null # cpu, cuda or cuda:N; null takes a GPU if there is one
seed: 0
dry_run: false # true only checks and tokenises the data, and shows an example from each data set
out: ${new_out} # the run's folder; if not given, the newest unfinished run with these settings is resumed
new_out: runs/train/${now:%Y-%m-%d_%H-%M-%S.%f}

hydra:
  help:
    header: Train a drafter for a frozen model, or train a ternary model to draft several tokens at once.
