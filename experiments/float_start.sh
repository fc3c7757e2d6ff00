#!/usr/bin/env bash
# Which quantiser suits a float model? Usage: float_start.sh DATA_DIR OUT
set -euo pipefail
train() {
  bitmtp-train -m model=smollm2-135m data.path="$data/gsm8k_train.jsonl.gz" data.validation=null objective=sft \
    trainer.max_steps=60 trainer.batch_size=4 trainer.log_every=10 trainer.keep_latents=false "$@"
}
data=$1
train model.quantization.rule=fitted,absmax model.quantization.embedding=true out="$2/ternary-embedding"
train model.quantization.rule=fitted,absmean model.quantization.embedding=false out="$2/dense-embedding"
