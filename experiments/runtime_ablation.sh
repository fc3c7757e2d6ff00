#!/usr/bin/env bash
# Adds width kernels, graphs and the on-device step in turn. It needs a GPU to mean anything.
# Usage: runtime_ablation.sh OUT [OVERRIDE...]
set -euo pipefail

bitmtp-eval -m runtime=generic,width,graphs,full decode=ar,hybrid,fused out="$1/in_turn" "${@:2}"
# Without graphs, launches can cost so much that they hide the kernels.
bitmtp-eval -m runtime.width_kernels=false decode=ar,hybrid,fused out="$1/generic_in_graphs" "${@:2}"
bitmtp-report "$1"
