# The paper does not publish its prompt, token limit or scorer.
defaults: [lm_eval, _self_]

kind: bitmtp.evaluation.math500.Math500Task
name: math500
yaml: hendrycks_math/hendrycks_math500.yaml
files: { test: math500.jsonl }
chat: true
instruction: 'Work step by step, and end with the answer in \boxed{}.'
max_new_tokens: 1024
