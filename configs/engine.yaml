# Settings shared by all commands that decode.
defaults:
  - runtime: full
  - _self_

device: null # cpu, cuda or cuda:N; null takes a GPU if there is one
dtype: null # of the KV cache and float layers; null is bfloat16 on a GPU and float32 on a CPU
cache_gb: null # the most memory for the KV cache, which grows on demand; null is 80% of what is free
temperature: 0 # 0 is greedy
top_k: null
top_p: 1
