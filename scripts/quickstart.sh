#!/usr/bin/env bash
# Installs, trains the embedded default, and compares its four drafting modes with plain decoding.
source "$(dirname "$0")/setup.sh"

out=runs/quickstart/$(date +%Y-%m-%d_%H-%M-%S)
python train.py out="$out/train"
python eval.py -m decode=ar,conf,spec,hybrid,fused out="$out/eval"
bitmtp-report "$out/eval"
