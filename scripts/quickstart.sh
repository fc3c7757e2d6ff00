#!/usr/bin/env bash
# Installs, trains a tiny model with MTP and then a drafter for it, and compares both ways to draft with plain decoding.
source "$(dirname "$0")/setup.sh"

out=runs/quickstart/$(date +%Y-%m-%d_%H-%M-%S)
python train.py out="$out/mtp"
python train.py model.path="$out/mtp" objective=drafter objective.drafter.layers=1 objective.drafter.blocks=12 \
  data.limit=1000 trainer.batch_size=8 trainer.epochs=2 out="$out/drafter"
python eval.py -m model.path="$out/drafter" decode=ar,conf,spec,hybrid,fused,tree out="$out/eval"
bitmtp-report "$out/eval"
