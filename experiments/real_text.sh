#!/usr/bin/env bash
# A 27M model that learns maths and code from random weights, and then to draft itself. It ends in OUT/packed.
# Usage: real_text.sh DATA_DIR OUT [TRAIN OVERRIDE...]
set -euo pipefail
data=$1 out=$2
common=(data.path="$out/data/train.jsonl" data.validation="$out/data/held_out.jsonl" data.max_length=2048
  trainer.keep_latents=false)

python3 "$(dirname "$0")/real_text_data.py" "$data" "$out/data"
bitmtp-train model=small objective=sft "${common[@]}" trainer.epochs=20 trainer.learning_rate=1e-3 \
  trainer.weight_decay=4 out="$out/sft" "${@:3}"
bitmtp-export model.path="$out/sft" out="$out/start"
# So strong a decay leaves small weights, which need a small learning rate.
bitmtp-train model.path="$out/start" objective=distill objective.regenerate=512 objective.coverage=1.5 "${common[@]}" \
  trainer.epochs=6 trainer.learning_rate=5e-5 trainer.schedule=linear out="$out/distill" "${@:3}"
bitmtp-export model.path="$out/distill" out="$out/packed"
