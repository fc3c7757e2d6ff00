# The metric is the one that fits the paper's scores. The cap is lm-eval's.
defaults: [lm_eval, _self_]

kind: bitmtp.evaluation.ifeval.IFEvalTask
name: ifeval
yaml: ifeval/ifeval.yaml
files: { train: ifeval.jsonl }
chat: true
max_new_tokens: 1280
metric: inst_level_strict_acc
