#!/usr/bin/env bash
# Every mode on the five tasks: scores on the whole sets in batches, and speed on 50 items of each, one at a time.
# Usage: five_tasks.sh OUT [OVERRIDE...]
set -euo pipefail
grid=(decode=ar,conf,spec,hybrid,fused task=gsm8k,math500,ifeval,humaneval_plus,mbpp_plus)

bitmtp-eval -m "${grid[@]}" limit=50 out="$1/speed" "${@:2}"
bitmtp-report "$1/speed"
bitmtp-eval -m "${grid[@]}" batch_size=128 out="$1/scores" "${@:2}"
bitmtp-report "$1/scores"
