defaults:
  - command
  - engine
  - model: base
  - decode: null
  - _self_

host: 127.0.0.1 # any address but loopback needs a key in BITMTP_API_KEY
port: 8000 # 0 picks a free port
name: null # the model's name in responses and in /v1/models; null is its path
max_new_tokens: 2048 # for requests without max_tokens; temperature, top_k and top_p also set the requests' defaults
batch_size: null # the most sequences decoded together; null is 256 on a GPU and 32 on a CPU
max_queue: 1024 # the most sequences running or waiting; further requests get a 429
max_body_mb: 4 # a larger request gets a 413

hydra:
  help:
    header: Serve a model over OpenAI's API.
