#!/usr/bin/env bash
# The lossless modes, greedy and sampled, alone and batched. "Same as ar" compares each with `ar` alone.
# Usage: agreement.sh OUT [OVERRIDE...]
set -euo pipefail

bitmtp-eval -m temperature=0,0.8 top_k=50 top_p=0.95 batch_size=1,32 decode=ar,spec,fused out="$1" "${@:2}"
bitmtp-report "$1"
