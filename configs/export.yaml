defaults:
  - command
  - model: base
  - _self_

out: ??? # a folder, or a file that ends in .gguf
format: null # packed or gguf; null writes a GGUF if `out` ends in .gguf
gguf_type: q2_0 # or q4_0: the same weights at twice the size, for builds of llama.cpp without Q2_0

hydra:
  help:
    header: Write a model as a packed folder for the engine, or as a GGUF file for llama.cpp.
