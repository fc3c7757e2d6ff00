#!/usr/bin/env bash
# Trains one model for each block size, and compares them. Usage: block_size.sh OUT [EVAL OVERRIDE...]
# TRAIN holds the overrides for training, such as "model=bonsai-1.7b trainer=paper".
set -euo pipefail
read -ra train <<< "${TRAIN:-}"

bitmtp-train -m objective.block_size=2,4,8,16 out="$1/train" "${train[@]}"
models=$(printf '%s,' "$1"/train/*/model)
bitmtp-eval -m model.path="${models%,}" decode=ar,spec,hybrid,fused out="$1/eval" "${@:2}"
bitmtp-report "$1/eval"
