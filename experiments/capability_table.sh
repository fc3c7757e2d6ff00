#!/usr/bin/env bash
# The paper's capability table, on lm-eval's standard prompts. Usage: capability_table.sh OUT [OVERRIDE...]
set -euo pipefail
models=bonsai-1.7b,bitmtp-1.7b-sft,bitmtp-1.7b-d4,bitmtp-1.7b-d8
tasks=mmlu,winogrande,hellaswag,arc_challenge,arc_easy,boolq,openbookqa,piqa,triviaqa,commonsense_qa,truthfulqa_mc2

bitmtp-eval -m model=$models decode=ar task=$tasks out="$1" "${@:2}"
bitmtp-report "$1"
