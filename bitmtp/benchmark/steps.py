"""Timing whole decoding steps: planning, the forward pass, acceptance, and the tokens' way to the host."""

import random
from collections.abc import Iterator
from dataclasses import is_dataclass
from itertools import count
from statistics import median
from typing import NamedTuple

import torch

from bitmtp.devices import clock
from bitmtp.engine.engine import Engine
from bitmtp.engine.modes import MODES, Mode
from bitmtp.engine.sampling import Sampling
from bitmtp.models.architecture import Architecture
from bitmtp.models.model import Drafting

DRAFTING = Drafting(block_size=8, mask_token_id=0)  # any model is timed in every mode, though greedy drafts then fail
CASES = [
    *MODES.values(),
    *(Mode(name="fused, no backoff", lookahead=None, rows=n, backoff=False) for n in (8, 16, 32, 64)),
    *(Mode(name="tree, no backoff", source="drafter", rows=n, backoff=False) for n in (16, 32)),
    Mode(name="lookup, no backoff", source="copies", backoff=False),
]
COPIED_BYTES = 1 << 28  # more than caches hold


class Workload(NamedTuple):
    context: int
    new_tokens: int
    batch_size: int
    repeats: int
    sampling: Sampling

    def prompts(self, architecture: Architecture, seed: int = 0) -> list[list[int]]:
        rng = random.Random(seed)
        return [rng.choices(range(architecture.config.vocab_size), k=self.context) for _ in range(self.batch_size)]


class Timing(NamedTuple):
    mode: str
    rows: int
    step_seconds: float
    prefill_seconds: float
    tokens_per_pass: float


def time_steps(engine: Engine, workload: Workload) -> Iterator[Timing]:
    """Medians of wall-clock times through `Engine.generate_many`, after one untimed round."""
    _, new_tokens, batch_size, repeats, sampling = workload
    seeds = count()

    def time(mode: Mode) -> tuple[float, float, float]:
        prompts = workload.prompts(engine.model.architecture, next(seeds))  # new ones, which the prefix cache lacks
        outs = engine.generate_many(prompts, mode, new_tokens, seed=0, batch_size=batch_size, **sampling.model_dump())
        step = sum(out.decode_seconds for out in outs) / max(out.passes for out in outs)
        prefill = sum(out.prefill_seconds for out in outs) / batch_size
        return step, prefill, sum(out.decoded for out in outs) / sum(out.passes for out in outs)

    cases = [case for case in CASES if case.source == "masks" or engine.can_verify_trees]
    cases = [case for case in cases if case.source != "drafter" or engine.drafter]
    modes = [engine.mode(case, batch_size) for case in cases if case.lossless or not sampling.temperature]
    _, *rounds = [[time(mode) for mode in modes] for _ in range(repeats + 1)]  # in turn, so that drift hits all alike
    for mode, *runs in zip(modes, *rounds, strict=True):
        yield Timing(
            mode.name,
            engine.runner.mode_at(mode, batch_size).width(engine.model.block_size),
            *map(median, zip(*runs, strict=True)),
        )


def bytes_a_step(engine: Engine, workload: Workload) -> int:
    """What a step must read: its weights, and the keys and values at the middle of a request."""
    transformer = engine.transformer
    head = transformer.shortlist if transformer.shortlist and not workload.sampling.temperature else transformer.head
    slots = workload.batch_size * (workload.context + workload.new_tokens // 2)
    return (
        _bytes([transformer.layers, head])
        + slots * engine.runner.cache.layers[: len(transformer.layers), 0, :, 0].nbytes
    )


def bandwidth(device: torch.device) -> float:
    """Bytes a second, read and written, in the best of several runs of large copies."""
    source, target = torch.ones(2, COPIED_BYTES, dtype=torch.uint8, device=device)

    def rate(copies: int = 8) -> float:
        start = clock(device)
        for _ in range(copies):
            target.copy_(source)
        return 2 * copies * COPIED_BYTES / (clock(device) - start)

    return max(rate() for _ in range(3))


def _bytes(value: object) -> int:
    if isinstance(value, torch.Tensor):
        return value.nbytes
    parts = list(vars(value).values()) if is_dataclass(value) else value
    return sum(map(_bytes, parts)) if isinstance(parts, list | tuple) else 0
