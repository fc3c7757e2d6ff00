defaults:
  - command
  - model: bonsai-1.7b
  - _self_

model:
  path: null # random weights at the model's shape; give a path to time real ones

context: 512
new_tokens: 64
repeats: 5
device: null
dtype: null

hydra:
  help:
    header: Time a whole decoding step in each mode.
