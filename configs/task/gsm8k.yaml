# The paper's protocol.
kind: bitmtp.evaluation.harness.HarnessTask
name: gsm8k
max_new_tokens: 1024
yaml: gsm8k/gsm8k.yaml
files: { train: gsm8k_train.jsonl, test: gsm8k_test.jsonl }
shots: 4
fewshot_seed: 1234
filter: flexible-extract
metric: exact_match
