#!/usr/bin/env bash
# A model of Bonsai-1.7B's shape learns the embedded task from random weights, and answers it in every mode.
# Usage: true_size.sh OUT [TRAIN OVERRIDE...]
set -euo pipefail

bitmtp-train model=bonsai-1.7b model.path=null trainer.max_steps=600 trainer.keep_latents=false \
  data.validation=null out="$1/run" "${@:2}"
bitmtp-export model.path="$1/run" out="$1/packed"
bitmtp-eval -m model.path="$1/packed" decode=ar,conf,spec,hybrid,fused out="$1/eval"
bitmtp-report "$1/eval"
