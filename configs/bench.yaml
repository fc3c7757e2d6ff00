defaults:
  - command
  - engine
  - model: bonsai-1.7b
  - _self_

model:
  path: null # random weights at the model's shape; give a path to time real ones

context: 512
new_tokens: 128
repeats: 5
batch_size: 1

hydra:
  help:
    header: Time a whole decoding step in each mode.
