"""Running a task on an engine, and writing what came of it."""

import json
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

from tqdm import tqdm

from bitmtp.devices import describe_device
from bitmtp.engine.engine import Engine
from bitmtp.engine.modes import Mode
from bitmtp.engine.output import Generation
from bitmtp.evaluation.results import FORMAT_VERSION, RESULTS, SAMPLES
from bitmtp.evaluation.task import Item, Task
from bitmtp.files import write_json


def evaluate(engine: Engine, model_name: str, mode: Mode, task: Task, items: list[Item], out: Path) -> dict[str, Any]:
    prompts = [engine.encode(item.prompt) for item in items]  # one that is too long stops us before any output
    longest = max(prompts, key=len)
    # Sizes the cache, compiles and captures, so that none of it is timed.
    next(iter(engine.stream(longest, mode, task.max_new_tokens)), None)

    out.mkdir(parents=True, exist_ok=True)
    generations: list[Generation] = []
    scores: list[float] = []
    with (out / SAMPLES).open("x", buffering=1) as samples:
        for index, item in enumerate(tqdm(items, desc=f"{task.name}, {mode.name}", leave=False, mininterval=1)):
            generations.append(engine.generate(prompts[index], mode, task.max_new_tokens, item.stop))
            scores.append(item.score(generations[-1].text))
            sample = {"index": index, "prompt": item.prompt, "reference": item.reference, "score": scores[-1]}
            print(json.dumps(sample | asdict(generations[-1])), file=samples)

    tokens, model = sum(generation.decoded for generation in generations), engine.model
    results = {
        "format_version": FORMAT_VERSION,
        "task": task.name,
        "decode": mode.name,
        "n": len(items),
        "score": 100 * fmean(scores),
        "tokens_per_second": tokens / sum(generation.decode_seconds for generation in generations),
        "tokens_per_pass": tokens / sum(generation.passes for generation in generations),
        "tokens": tokens,
        "model": model_name,
        "origin": model.origin and model.origin.model_dump(),
        "quantization": model.quantization and model.quantization.model_dump(),
        "drafting": model.drafting and model.drafting.model_dump(),
        "mode": mode.model_dump(),
        "protocol": task.model_dump(),
        "hardware": describe_device(engine.device),
        "dtype": engine.dtype,
        "versions": {package: version(package) for package in ("torch", "transformers")},
    }
    write_json(out / RESULTS, results)
    return results
