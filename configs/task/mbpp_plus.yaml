# The paper does not publish its prompt.
defaults: [humaneval_plus, _self_]

name: mbpp_plus
dataset: mbpp
file: MbppPlus-v0.2.0.jsonl
instruction: Write the Python function described below. Answer with the whole program in one code block.
stop: []
