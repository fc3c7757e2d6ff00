"""Timing whole decoding steps: planning, the forward pass, acceptance, and the tokens' way to the host."""

import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from bitmtp.engine.engine import Engine
from bitmtp.engine.modes import MODES, Mode
from bitmtp.engine.step import pass_width
from bitmtp.errors import BitMTPError
from bitmtp.models.model import Drafting, Model

# For each block size: every mode as the paper sizes it, then passes of 16, 31 and 61 rows.
CASES = {8: list(MODES.values()), 16: [MODES["spec"], MODES["fused"], Mode(name="fused", lookahead=3)]}


class Timing(NamedTuple):
    mode: str
    block_size: int
    rows: int
    step_seconds: float
    prefill_seconds: float


def time_steps(
    model: Model, load: Callable[[Model], Engine], context: int, new_tokens: int, repeats: int
) -> Iterator[Timing]:
    """Medians of wall-clock times through `Engine.generate`, each after one untimed request.

    A step takes as long whether or not its drafts are good, so any model is timed in every mode.
    """
    if context + new_tokens > model.architecture.context:
        raise BitMTPError(f"context + new_tokens is past the model's {model.architecture.context} positions")
    prompt = random.Random(0).choices(range(model.architecture.config.vocab_size), k=context)
    for block_size, modes in CASES.items():
        engine = load(replace(model, drafting=Drafting(block_size=block_size, mask_token_id=0)))
        for mode in modes:
            _, *runs = [engine.generate(prompt, mode, new_tokens) for _ in range(repeats + 1)]
            step, prefill = median(r.decode_seconds / r.passes for r in runs), median(r.prefill_seconds for r in runs)
            yield Timing(mode.name, block_size, pass_width(mode, block_size), step, prefill)
        del engine  # before the next is loaded
