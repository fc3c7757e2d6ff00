"""`bitmtp-lm-eval`: `lm-eval run`, with the engine as its model. lm-eval itself finds no plug-ins."""

import sys

import lm_eval.models  # noqa: F401  (it registers lm-eval's own models, which it would skip once ours is there)
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.registry import model_registry

from bitmtp.cli.errors import plain_errors

model_registry.register("bitmtp", target="bitmtp.evaluation.adapter:BitMTPLM")  # imported when it is used


def main() -> None:
    program, *arguments = sys.argv
    sys.argv = [program, "run", "--model", "bitmtp", *(arguments or ["--help"])]
    with plain_errors():
        cli_evaluate()
