defaults:
  - command
  - model: base
  - _self_

out: ??? # a folder, or a file that ends in .gguf
format: null # packed or gguf; null writes a GGUF if `out` ends in .gguf
gguf_type: q4_0 # which every llama.cpp runs, or q2_0: the same weights at half the size, for builds that have it

hydra:
  help:
    header: Write a model as a packed folder for the engine, or as a GGUF file for llama.cpp.
