# The paper does not name its metric; this is the one that fits its scores. The token limit is lm-eval's.
defaults: [lm_eval, _self_]

kind: bitmtp.evaluation.ifeval.IFEvalTask
name: ifeval
yaml: ifeval/ifeval.yaml
files: { train: ifeval.jsonl }
chat: true
max_new_tokens: 1280
metric: inst_level_strict_acc
