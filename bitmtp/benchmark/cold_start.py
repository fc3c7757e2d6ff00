"""What a new process pays to use a model folder. This module imports little, so that imports are timed."""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

CACHE_SLOTS = 4096
FIRST_PROMPT = 32  # tokens


class ColdStart(NamedTuple):
    import_seconds: float  # from starting Python to having `Engine`
    first_token_seconds: float  # from there on
    peak_bytes: int  # held by PyTorch on a GPU; the whole process on a CPU


def cold_start(folder: Path, prompt: list[int], options: dict[str, Any], sampling: dict[str, Any]) -> ColdStart:
    # A fork server's child inherits neither our imports nor our peak memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_measure, time.time(), folder, prompt, options, sampling).result()


def _measure(
    started: float, folder: Path, prompt: list[int], options: dict[str, Any], sampling: dict[str, Any]
) -> ColdStart:
    import torch

    from bitmtp.engine.decoder import SPARE_SLOTS
    from bitmtp.engine.engine import Engine

    imported = time.time()
    engine = Engine.from_pretrained(folder, **options)
    engine.generate(prompt[:FIRST_PROMPT], max_new_tokens=1, **sampling)
    answered = time.time()
    engine.decoder(CACHE_SLOTS - SPARE_SLOTS)
    engine.generate(prompt[: CACHE_SLOTS // 2], max_new_tokens=8, **sampling)
    if engine.device.type == "cuda":
        peak = torch.cuda.max_memory_reserved(engine.device)
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return ColdStart(imported - started, answered - imported, peak)
