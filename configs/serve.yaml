defaults:
  - command
  - engine
  - model: base
  - decode: null
  - _self_

host: 127.0.0.1 # any address but loopback needs a key in BITMTP_API_KEY
port: 8000 # 0 takes a free one
name: null # what replies and /v1/models call the model; null is its path
max_new_tokens: 2048 # for a request without max_tokens; temperature, top_k and top_p are such defaults too
batch_size: null # the most sequences that share a pass; null is 256 on a GPU and 32 on a CPU
max_queue: 1024 # sequences, running or waiting; more get a 429
max_body_mb: 4 # a larger request gets a 413

hydra:
  help:
    header: Serve a model over OpenAI's API.
