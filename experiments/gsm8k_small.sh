#!/usr/bin/env bash
# A small ternary model, from random weights, on real text. Usage: gsm8k_small.sh DATA_DIR OUT
set -euo pipefail
mkdir -p "$2"
# Frame the training questions as lm-eval frames the test questions.
gzip -dc "$1/gsm8k_train.jsonl.gz" | sed 's/^{"question": "/&Question: /; s/", "answer": "/\\nAnswer:&/' > "$2/train.jsonl"
bitmtp-train model=small data.path="$2/train.jsonl" objective.coverage=1.5 trainer.epochs=10 \
  trainer.batch_size=64 trainer.micro_batch_rows=65536 trainer.learning_rate=1e-3 out="$2/run"
# It was trained on single questions, so it is asked without the protocol's four worked examples.
"$(dirname "$0")/row_budget.sh" "$2/eval" model.path="$2/run/model" task=gsm8k task.shots=0 limit=500 \
  max_new_tokens=256 data_dir="$1"
