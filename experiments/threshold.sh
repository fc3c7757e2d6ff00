#!/usr/bin/env bash
# What trusting drafts costs and gains; min_run=1 is `conf`. Usage: threshold.sh OUT [OVERRIDE...]
set -euo pipefail

bitmtp-eval -m decode=ar,spec,fused out="$1/lossless" "${@:2}"
bitmtp-eval -m decode=hybrid decode.threshold=0.5,0.7,0.9,0.99 decode.min_run=1,3,6 out="$1/lossy" "${@:2}"
bitmtp-report "$1"
