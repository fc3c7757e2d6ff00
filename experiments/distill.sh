#!/usr/bin/env bash
# `distill` against `mtp`, and without each of its parts. Usage: distill.sh DATA_DIR OUT
# All start from one small model, released without its latents. The runs share one GPU of 80 GB.
set -euo pipefail
data=$1 out=$2
common=(data.path="[$data/gsm8k_train.jsonl.gz,$data/math_train.jsonl.gz,$data/gpteacher_codegen.json.gz]"
  data.max_length=1024 data.validation=null trainer.batch_size=64 trainer.keep_latents=false logger=csv)

bitmtp-train model=small objective=sft "${common[@]}" trainer.epochs=5 trainer.learning_rate=1e-3 out="$out/sft"
bitmtp-export model.path="$out/sft" out="$out/start"

tune() {
  bitmtp-train model.path="$out/start" "${common[@]}" trainer.max_steps=600 trainer.learning_rate=3e-4 \
    trainer.schedule=linear trainer.micro_batch_rows=12288 "${@:2}" out="$out/$1"
  python3 "$(dirname "$0")/compare_drafters.py" "$out/start" "$out/$1" --limit 128 \
    --data "$data/gsm8k_test.jsonl.gz" "$data/math500.jsonl.gz" > "$out/$1.md"
}
distill=(objective=distill objective.regenerate=384)
tune mtp &
tune distill "${distill[@]}" &
tune drafts-from-text "${distill[@]}" objective.sharpness=null &
unsharpened=("${distill[@]}" objective.sharpness=1)
tune unsharpened "${unsharpened[@]}" &
tune unsharpened-no-regenerate "${unsharpened[@]}" objective.regenerate=0 &
tune unsharpened-no-hold "${unsharpened[@]}" objective.hold=0 &
tune unsharpened-no-reach "${unsharpened[@]}" objective.reach=false &
tune unsharpened-1e-3 "${unsharpened[@]}" trainer.learning_rate=1e-3 &
tune mtp-1e-3 trainer.learning_rate=1e-3 &
for job in $(jobs -p); do wait "$job"; done
head -n 3 "$out/mtp.md"
tail -qn 1 "$out"/*.md
