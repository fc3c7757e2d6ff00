defaults:
  - command
  - model: tiny
  - data: default
  - objective: mtp
  - trainer: default
  - logger: wandb
  - _self_

device: null # cpu, cuda or cuda:N; null takes a GPU if there is one
seed: 0
out: runs/train/${now:%Y-%m-%d_%H-%M-%S.%f}

hydra:
  help:
    header: Train a ternary model to draft several tokens at once.
