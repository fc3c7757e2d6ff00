# @package _global_
# For training: Bonsai-1.7B on one 80 GB GPU in a few hours, on 100,000 prompts of the paper's corpora.
defaults:
  - override /model: bonsai-1.7b
  - override /objective: distill

data:
  path:
    - { path: HuggingFaceTB/smoltalk, name: all, limit: 60000 }
    - { path: dyyyyyyyy/ScaleQuest-Math, limit: 20000 }
    - { path: OpenCoder-LLM/opc-sft-stage2, name: educational_instruct, limit: 20000 }
trainer:
  epochs: 2
