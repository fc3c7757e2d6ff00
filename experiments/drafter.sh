#!/usr/bin/env bash
# A drafter for the real SmolLM2, on no test item, and its speed. Usage: drafter.sh DATA_DIR OUT [TRAIN OVERRIDE...]
set -euo pipefail
data=$1 out=$2

python3 "$(dirname "$0")/drafter_prompts.py" "$data" "$out/prompts.jsonl"
bitmtp-train model=smollm2-135m objective=drafter data.path="$out/prompts.jsonl" out="$out/run" "${@:3}"
bitmtp-eval -m model.path="$out/run" decode=ar,lookup,tree task=gsm8k,math500,ifeval,humaneval_plus,mbpp_plus \
  limit=24 data_dir="$data" out="$out/eval"
bitmtp-report "$out/eval"
