"""Timing whole decoding steps: planning, the forward pass, acceptance, and the tokens' way to the host."""

import random
from statistics import median
from typing import NamedTuple

from bitmtp.engine.engine import Engine
from bitmtp.engine.modes import MODES, Mode
from bitmtp.engine.step import pass_width
from bitmtp.errors import BitMTPError


class Timing(NamedTuple):
    mode: str
    rows: int
    step_seconds: float
    prefill_seconds: float


def benchmarked_modes(engine: Engine) -> list[Mode]:
    if engine.model.drafting is None:
        return [MODES["ar"]]
    wider = [Mode(name=f"fused, {blocks} blocks", lookahead=blocks) for blocks in (3, 8)]
    return [*MODES.values(), *wider]


def time_mode(engine: Engine, mode: Mode, context: int, new_tokens: int, repeats: int) -> Timing:
    """Medians of wall-clock times through `Engine.generate`, after one untimed request."""
    config, drafting = engine.transformer.config, engine.model.drafting
    if context + new_tokens > config.max_position_embeddings:
        raise BitMTPError(f"context + new_tokens is past the model's {config.max_position_embeddings} positions")
    prompt = random.Random(0).choices(range(config.vocab_size), k=context)
    _, *runs = (engine.generate(prompt, mode, new_tokens) for _ in range(repeats + 1))
    return Timing(
        mode.name,
        pass_width(mode, drafting.block_size if drafting else 1),
        median(run.decode_seconds / run.passes for run in runs),
        median(run.prefill_seconds for run in runs),
    )
