"""Timing whole decoding steps: planning, the forward pass, acceptance, and the tokens' way to the host."""

import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from bitmtp.engine.engine import Engine
from bitmtp.engine.modes import MODES, Mode
from bitmtp.engine.sampling import Sampling
from bitmtp.errors import BitMTPError
from bitmtp.models.model import Drafting, Model

BLOCK_SIZE = 8
CASES = [
    *MODES.values(),
    *(Mode(name="fused, no backoff", lookahead=None, rows=n, backoff=False) for n in (8, 16, 32, 64)),
]


class Workload(NamedTuple):
    context: int
    new_tokens: int
    batch_size: int
    sampling: Sampling


class Timing(NamedTuple):
    mode: str
    rows: int
    step_seconds: float
    prefill_seconds: float
    tokens_per_pass: float


def time_steps(model: Model, load: Callable[[Model], Engine], workload: Workload, repeats: int) -> Iterator[Timing]:
    """Medians of wall-clock times through `Engine.generate_many`, after one untimed round.

    Any model is timed in every mode, with token 0 for a mask. Greedy drafts then fail, and `fused` backs off.
    """
    context, new_tokens, batch_size, sampling = workload
    if context + new_tokens > model.architecture.context:
        raise BitMTPError(f"context + new_tokens is past the model's {model.architecture.context} positions")
    rng, vocabulary = random.Random(0), range(model.architecture.config.vocab_size)
    prompts = [rng.choices(vocabulary, k=context) for _ in range(batch_size)]
    engine = load(replace(model, drafting=Drafting(block_size=BLOCK_SIZE, mask_token_id=0)))

    def time(mode: Mode) -> tuple[float, float, float]:
        outs = engine.generate_many(prompts, mode, new_tokens, seed=0, batch_size=batch_size, **sampling.model_dump())
        step = sum(out.decode_seconds for out in outs) / max(out.passes for out in outs)
        return step, outs[0].prefill_seconds, new_tokens * batch_size / sum(out.passes for out in outs)

    modes = [engine.mode(case, batch_size) for case in CASES if case.lossless or not sampling.temperature]
    _, *rounds = [[time(mode) for mode in modes] for _ in range(repeats + 1)]  # in turn, so that drift hits all alike
    for mode, *runs in zip(modes, *rounds, strict=True):
        yield Timing(mode.name, mode.width(BLOCK_SIZE), *map(median, zip(*runs, strict=True)))
