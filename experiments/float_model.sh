#!/usr/bin/env bash
# What rounding costs a real float model, and what training wins back. Usage: float_model.sh DATA_DIR OUT [OVERRIDE...]
set -euo pipefail
data=$1 out=$2

bitmtp-train model=smollm2-135m data.max_length=1024 trainer.epochs=3 trainer.validate_every=100 out="$out/run" \
  data.path="[$data/gsm8k_train.jsonl.gz,$data/math_train.jsonl.gz,$data/gpteacher_codegen.json.gz]" "${@:3}"
python3 "$(dirname "$0")/plot_validation.py" "$out/run" "$out"
bitmtp-eval -m model.path="$out/run" decode=ar,spec,fused task=gsm8k task.shots=0 limit=50 max_new_tokens=256 \
  data_dir="$data" out="$out/eval"
