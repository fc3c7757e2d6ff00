"""Timing many requests from start to end, prefill included."""

import random
from collections.abc import Iterator
from itertools import count
from time import perf_counter
from typing import NamedTuple

import torch

from bitmtp.engine.engine import Engine

SEEDS = count()
FIRST_CALLS = (1, 7, 11, 13, 100)  # prompts


class BatchWorkload(NamedTuple):
    name: str
    requests: int
    lengths: range  # of a prompt's own tokens
    new_tokens: int  # 0 asks for the likelihood of each text instead
    batch_size: int | None = None
    shared: int = 0  # tokens that all prompts start with

    def prompts(self, vocabulary: int) -> list[list[int]]:
        """New ones each time, which the prefix cache lacks."""
        rng = random.Random(next(SEEDS))
        prefix = rng.choices(range(vocabulary), k=self.shared)
        return [prefix + rng.choices(range(vocabulary), k=rng.choice(self.lengths)) for _ in range(self.requests)]


WORKLOADS = {
    "mixed_32": BatchWorkload("Mixed prompts, batch 32", 512, range(50, 901), 256, 32),
    "mixed_256": BatchWorkload("Mixed prompts, batch 256", 512, range(50, 901), 256, 256),
    "short_256": BatchWorkload("Short prompts, batch 256", 1024, range(20, 81), 256, 256),
    "equal_32": BatchWorkload("32 prompts of 512 tokens", 32, range(512, 513), 256, 32),
    "shared_prefix": BatchWorkload("Shared prefix, batch 32", 512, range(40, 41), 4, 32, shared=900),
    "likelihoods": BatchWorkload("Likelihoods", 512, range(20, 81), 0),
}


class Result(NamedTuple):
    name: str
    decode: str
    seconds: float
    requests: int
    tokens: int  # generated
    peak_bytes: int | None  # that PyTorch reserved on the GPU


def time_first_calls(engine: Engine) -> Iterator[Result]:
    """Of a new engine, with any compiling and capturing. Only an empty TRITON_CACHE_DIR makes the first compile."""
    for prompts in FIRST_CALLS:
        workload = BatchWorkload(f"First call, batch of {prompts}", prompts, range(20, 81), 16)
        yield _time(engine, workload, engine.mode(None).name)


def time_workload(engine: Engine, workload: BatchWorkload) -> Iterator[Result]:
    """In `ar` and in the default mode, each after an untimed call."""
    for decode in dict.fromkeys(["ar", engine.mode(None).name]) if workload.new_tokens else [""]:
        _time(engine, workload, decode)
        yield _time(engine, workload, decode)


def _time(engine: Engine, workload: BatchWorkload, decode: str) -> Result:
    prompts, on_gpu = workload.prompts(engine.model.architecture.config.vocab_size), engine.device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(engine.device)
    start, tokens = perf_counter(), 0
    if workload.new_tokens:
        outs = engine.generate_many(prompts, decode, workload.new_tokens, batch_size=workload.batch_size)
        tokens = sum(out.decoded for out in outs)
    else:
        engine.likelihoods([(text[:1], text[1:]) for text in prompts])
    seconds, peak = perf_counter() - start, torch.cuda.max_memory_reserved(engine.device) if on_gpu else None
    return Result(workload.name, decode, seconds, workload.requests, tokens, peak)
