"""What a new process pays to use a model folder. This module imports little, so that imports are timed."""

import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

FIRST_PROMPT, LONGEST_PROMPT = 32, 2048  # tokens; both fit the KV cache at its first size


class ColdStart(NamedTuple):
    import_seconds: float  # from starting Python to having `Engine`
    first_token_seconds: float  # from there on
    peak_bytes: int  # held by PyTorch on a GPU; the whole process on a CPU


def cold_start(folder: Path, prompt: list[int], options: dict[str, Any], sampling: dict[str, Any]) -> ColdStart:
    # A fork server's child inherits neither our imports nor our peak memory. Windows has none, and needs none.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    ) as pool:
        return pool.submit(_measure, time.time(), folder, prompt, options, sampling).result()


def _measure(
    started: float, folder: Path, prompt: list[int], options: dict[str, Any], sampling: dict[str, Any]
) -> ColdStart:
    import torch

    from bitmtp.engine.engine import Engine

    imported = time.time()
    engine = Engine.from_pretrained(folder, **options)
    engine.generate(prompt[:FIRST_PROMPT], max_new_tokens=1, **sampling)
    answered = time.time()
    engine.generate(prompt[:LONGEST_PROMPT], max_new_tokens=8, **sampling)
    peak = torch.cuda.max_memory_reserved(engine.device) if engine.device.type == "cuda" else _peak_resident_bytes()
    return ColdStart(imported - started, answered - imported, peak)


def _peak_resident_bytes() -> int:
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
