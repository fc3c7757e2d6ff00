defaults:
  - command
  - model: base
  - _self_

out: ??? # a folder, or a file that ends in .gguf
format: null # packed or gguf; null writes a GGUF if `out` ends in .gguf
gguf_type: q4_0 # q4_0 runs in every llama.cpp; q2_0 holds the same weights in half the size, but needs a newer build

hydra:
  help:
    header: Write a model as a packed folder for the engine, or as a GGUF file for llama.cpp.
