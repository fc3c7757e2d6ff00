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
cold_start: true # also time a new process, on a packed copy in the temporary folder
baseline: true # also time Transformers, which needs two bytes a weight and compiles for a minute
# Time many requests from start to end instead. A list of any of:
# first_calls, mixed_32, mixed_256, short_256, equal_32, shared_prefix, likelihoods
workloads: []

hydra:
  help:
    header: Time a whole decoding step in each mode, beside the memory floor and Transformers.
