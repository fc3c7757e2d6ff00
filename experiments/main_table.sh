#!/usr/bin/env bash
# The paper's main table. Usage: main_table.sh OUT [OVERRIDE...]
# PLAIN and DRAFTING list the models, with commas between them.
set -euo pipefail
plain=${PLAIN:-prism-ml/Ternary-Bonsai-1.7B-unpacked,VCLab-PolyU/BitMTP-Bonsai-1.7B-SFT}
drafting=${DRAFTING:-VCLab-PolyU/BitMTP-Bonsai-1.7B-D4,VCLab-PolyU/BitMTP-Bonsai-1.7B-D8}
tasks=gsm8k,math500,ifeval,humaneval_plus,mbpp_plus

bitmtp-eval -m model.path="$plain" decode=ar task=$tasks out="$1/plain" "${@:2}"
bitmtp-eval -m model.path="$drafting" decode=ar,conf,spec,hybrid,fused task=$tasks out="$1/drafting" "${@:2}"
bitmtp-report "$1"
