#!/usr/bin/env bash
# Every mode, then `fused` at each row budget, with and without second choices. Usage: row_budget.sh OUT [OVERRIDE...]
set -euo pipefail

bitmtp-eval -m decode=ar,conf,spec,hybrid out="$1/others" "${@:2}"
bitmtp-eval -m decode=fused decode.rows=8,16,32,64 decode.second_choices=true,false out="$1/fused" "${@:2}"
bitmtp-report "$1"
