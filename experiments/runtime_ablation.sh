#!/usr/bin/env bash
# Adds width kernels, graphs and the on-device step in turn. It needs a GPU to mean anything.
# Usage: runtime_ablation.sh OUT [OVERRIDE...]
set -euo pipefail

bitmtp-eval -m runtime=generic,width,graphs,full decode=ar,hybrid,fused out="$1" "${@:2}"
bitmtp-report "$1"
