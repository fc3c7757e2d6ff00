defaults:
  - command
  - engine
  - model: bonsai-1.7b
  - _self_

model:
  path: null # null times random weights at the model's shape; give a path to time real ones

context: 512  # prompt tokens
new_tokens: 128
repeats: 5
batch_size: 1
cold_start: true # also time start-up in a new process, which loads a packed copy from the temporary folder
baseline: true # also time Transformers, which needs two bytes a weight and compiles for a minute
# Instead of single steps, time whole batches of requests. A list of any of:
# first_calls, mixed_32, mixed_256, short_256, equal_32, shared_prefix, likelihoods
workloads: []

hydra:
  help:
    header: Time a decoding step in each mode, and compare it with the memory-bandwidth limit and with Transformers.
