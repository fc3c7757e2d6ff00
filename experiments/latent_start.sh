#!/usr/bin/env bash
# Where should the latents of a ternary release start? Usage: latent_start.sh DATA_DIR OUT RULE
# Trains a release on part of MATH, drops its latents, and fine-tunes it for one epoch on the rest of MATH
# and on GSM8K. No example comes twice, so the last logged losses are on unseen text.
set -euo pipefail
data=$1 out=$2 rule=$3
mkdir -p "$out"
gzip -dc "$data/math_train.jsonl.gz" | awk -v out="$out" '{ print > (out (NR % 3 ? "/first.jsonl" : "/rest.jsonl")) }'

bitmtp-train model=small model.quantization.rule="$rule" objective=sft data.path="$out/first.jsonl" \
  data.validation=null data.max_length=512 trainer.epochs=4 trainer.micro_batch_rows=32768 out="$out/pretrained"
bitmtp-export model.path="$out/pretrained" out="$out/release"

tune() {
  bitmtp-train data.max_length=512 trainer.micro_batch_rows=32768 trainer.batch_size=16 trainer.max_steps=120 \
    data.validation=null trainer.log_every=40 trainer.keep_latents=false "$@"
}
for file in "$out/rest.jsonl" "$data/gsm8k_train.jsonl.gz"; do
  name=$(basename "${file%%.jsonl*}")
  tune model.path="$out/pretrained" data.path="$file" out="$out/$name-own" &
  for spread in 0 0.25 1 4; do
    tune model.path="$out/release" data.path="$file" trainer.latent_spread=$spread out="$out/$name-$spread" &
  done
done
for job in $(jobs -p); do wait "$job"; done
