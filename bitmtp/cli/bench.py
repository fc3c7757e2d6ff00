"""`bitmtp-bench`: what a model costs to run, beside the memory floor and Transformers."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from pydantic import PositiveInt

from bitmtp.benchmark.cold_start import FIRST_PROMPT, cold_start
from bitmtp.cli.command import run_command
from bitmtp.cli.models import open_checkpoint
from bitmtp.engine.settings import EngineSettings
from bitmtp.errors import BitMTPError
from bitmtp.models.settings import ModelSettings
from bitmtp.reporting.formats import Table, to_markdown

if TYPE_CHECKING:
    from bitmtp.benchmark.steps import Timing, Workload
    from bitmtp.engine.engine import Engine
    from bitmtp.models.checkpoint import Checkpoint
    from bitmtp.models.model import Model


class BenchSettings(EngineSettings):
    context: PositiveInt
    new_tokens: PositiveInt
    repeats: PositiveInt
    batch_size: PositiveInt
    cold_start: bool
    baseline: bool
    workloads: list[str]


def run(settings: BenchSettings) -> None:
    from bitmtp.benchmark.random_weights import with_random_drafter
    from bitmtp.benchmark.steps import DRAFTING, Workload
    from bitmtp.devices import describe_device, pick_device
    from bitmtp.engine.engine import Engine

    chosen, device = settings.model, pick_device(settings.device)
    checkpoint = open_checkpoint(chosen.path, chosen) if chosen.path else None
    model = replace(checkpoint.model if checkpoint else _random_model(chosen), drafting=DRAFTING)
    if settings.workloads:
        return _print_workloads(checkpoint.model if checkpoint else model, settings)
    workload = Workload(settings.context, settings.new_tokens, settings.batch_size, settings.repeats, settings.sampling)
    if workload.context + workload.new_tokens > model.architecture.context:
        raise BitMTPError(f"context + new_tokens is past the model's {model.architecture.context} positions")
    print(
        f"{chosen.path or 'Random weights'}, {model.architecture.parameters / 1e6:,.1f}M parameters, on "
        f"{describe_device(device)}; batch {settings.batch_size}, {settings.context} tokens of context",
        flush=True,
    )
    drafted = model if model.drafter or not model.architecture.group_sizes() else with_random_drafter(model, device)
    engine = Engine(drafted, **settings.engine_options)
    plain = _print_steps(engine, workload)
    if settings.cold_start:
        _print_cold_start(engine, model, checkpoint, workload, chosen.weights)
    del engine  # leaves its memory to the baseline
    times = {"BitMTP": (plain.step_seconds, plain.prefill_seconds)}
    if settings.baseline:
        from bitmtp.benchmark.baseline import time_transformers

        name = "Transformers, bfloat16, " + ("compiled static cache" if device.type == "cuda" else "static cache")
        times[name] = time_transformers(model.architecture, device, workload)
    rows = [[name, f"{workload.batch_size / step:,.1f}", f"{fill * 1e3:,.1f}"] for name, (step, fill) in times.items()]
    print(to_markdown(Table(["runtime", "plain decoding, tok/s", "prefill, ms"], rows)))


def _random_model(chosen: ModelSettings) -> "Model":
    from bitmtp.benchmark.random_weights import random_model
    from bitmtp.models.architecture import Architecture
    from bitmtp.models.model import new_quantization

    if not chosen.shape:
        raise BitMTPError("name a model config that has a shape, or pass model.path=FOLDER")
    architecture = Architecture.from_dict(chosen.shape)
    return random_model(architecture, new_quantization(architecture, chosen))


def _print_steps(engine: "Engine", workload: "Workload") -> "Timing":
    """Returns the timing of plain decoding."""
    from bitmtp.benchmark.steps import bandwidth, bytes_a_step, time_steps

    size, rate = bytes_a_step(engine, workload), bandwidth(engine.device)
    floor, timings = size / rate, list(time_steps(engine, workload))
    rows = [
        [
            t.mode,
            str(t.rows),
            f"{t.step_seconds * 1e3:.3f}",
            f"{t.tokens_per_pass:.2f}",
            f"{floor / t.step_seconds:.0%}",
        ]
        for t in timings
    ]
    print(to_markdown(Table(["decode", "rows", "step, ms", "tokens a pass", "share of the floor"], rows)))
    print(f"Memory floor: {floor * 1e3:.3f} ms, to read {size / 1e6:,.1f} MB at {rate / 1e9:,.0f} GB/s", flush=True)
    return timings[0]


def _print_workloads(model: "Model", settings: BenchSettings) -> None:
    from bitmtp.benchmark.workloads import WORKLOADS, time_first_calls, time_workload
    from bitmtp.devices import describe_device
    from bitmtp.engine.engine import Engine

    if unknown := set(settings.workloads) - {"first_calls", *WORKLOADS}:
        raise BitMTPError(f"workloads must be among first_calls, {', '.join(WORKLOADS)}, not {min(unknown)!r}")
    engine = Engine(model, **settings.engine_options)
    print(f"{settings.model.path or 'Random weights'}, on {describe_device(engine.device)}", flush=True)
    results = list(time_first_calls(engine)) if "first_calls" in settings.workloads else []
    for name in filter(WORKLOADS.__contains__, settings.workloads):
        results += time_workload(engine, WORKLOADS[name])
    rows = [
        [
            name,
            decode,
            f"{seconds:.3f}",
            f"{requests / seconds:,.1f}",
            f"{tokens / seconds:,.0f}",
            f"{peak / 1e9:.1f}" if peak else "",
        ]
        for name, decode, seconds, requests, tokens, peak in results
    ]
    print(to_markdown(Table(["workload", "decode", "seconds", "requests/s", "new tok/s", "GPU memory, GB"], rows)))


def _print_cold_start(
    engine: "Engine", model: "Model", checkpoint: "Checkpoint | None", workload: "Workload", weights: str
) -> None:
    from bitmtp.engine.kv_cache import FIRST_SLOTS
    from bitmtp.models.chat import Chat
    from bitmtp.models.checkpoint import save_model

    sampling = workload.sampling.model_dump()
    prompt = workload.prompts(model.architecture)[0]
    options = {"device": str(engine.device), "dtype": engine.dtype, "runtime": engine.runtime, "weights": weights}
    with TemporaryDirectory() as scratch:
        if checkpoint and not model.quantization:
            folder = checkpoint.source.path
        else:
            folder, chat = Path(scratch, "packed"), checkpoint.chat() if checkpoint else Chat.learn([], 512)
            save_model(model, chat, folder, "packed", None, engine.device)
        engine.generate(prompt[:FIRST_PROMPT], max_new_tokens=1, **sampling)  # so that its kernels are compiled
        imports, first_token, peak = cold_start(folder, prompt, options, sampling)
    print(
        f"A new process, from a {'packed' if model.quantization else 'float'} folder to its first token: "
        f"{imports + first_token:.1f} s, of which {imports:.1f} s import Python packages\n"
        f"Its peak memory with a KV cache of {FIRST_SLOTS:,} slots: {peak / 1e9:.2f} GB",
        flush=True,
    )


def main() -> None:
    run_command("bench", BenchSettings, run)
