# The paper's protocol: the bare prompt is continued, and the base and plus tests must all pass.
kind: bitmtp.evaluation.code.CodeTask
name: humaneval_plus
dataset: humaneval
file: HumanEvalPlus-v0.1.10.jsonl
instruction: null
stop: ["\nclass", "\ndef", "\n#", "\n@", "\nprint", "\nif"]
max_new_tokens: 1024
# EvalPlus's own limits, 1 second a test and 4 GiB, fail some reference solutions.
min_time_limit: 4
memory_gib: 8
