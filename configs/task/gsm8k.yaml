# The paper's protocol.
defaults: [lm_eval, _self_]

kind: bitmtp.evaluation.gsm8k.GSM8KTask
name: gsm8k
yaml: gsm8k/gsm8k.yaml
files: { train: gsm8k_train.jsonl, test: gsm8k_test.jsonl }
chat: true
shots: 4
max_new_tokens: 1024
filter: flexible-extract
metric: exact_match
