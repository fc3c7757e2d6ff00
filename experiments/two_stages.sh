#!/usr/bin/env bash
# The paper's recipe: fine-tuning, then the joint objective. Repeat it to resume. Usage: two_stages.sh OUT [OVERRIDE...]
set -euo pipefail

grep -qs '"finished": true' "$1/sft/run.json" ||
  bitmtp-train model=bonsai-1.7b "${@:2}" objective=sft trainer.clip=1 out="$1/sft"
bitmtp-train model=bonsai-1.7b "${@:2}" model.path="$1/sft" out="$1/mtp"
