"""`bitmtp-bench`: the time of a whole step in each mode."""

from functools import partial

from pydantic import PositiveInt

from bitmtp.cli.command import run_command
from bitmtp.cli.models import open_checkpoint
from bitmtp.errors import BitMTPError
from bitmtp.evaluation.settings import EngineSettings
from bitmtp.reporting.formats import Table, to_markdown


class BenchSettings(EngineSettings):
    context: PositiveInt
    new_tokens: PositiveInt
    repeats: PositiveInt
    batch_size: PositiveInt


def run(settings: BenchSettings) -> None:
    import torch

    from bitmtp.devices import describe_device, pick_device
    from bitmtp.engine.engine import Engine
    from bitmtp.evaluation.benchmark import Workload, time_steps
    from bitmtp.models.architecture import Architecture
    from bitmtp.models.model import new_quantization, random_model

    chosen, device = settings.model, pick_device(settings.device)
    if chosen.path:
        model = open_checkpoint(chosen.path, chosen).model
    elif chosen.shape:
        architecture = Architecture.from_dict(chosen.shape)
        model = random_model(architecture, new_quantization(architecture, chosen))
    else:
        raise BitMTPError("name a model config that has a shape, or pass model.path=FOLDER")
    print(
        f"{chosen.path or 'Random weights'}, {model.architecture.parameters / 1e6:,.1f}M parameters, on "
        f"{describe_device(device)}; batch {settings.batch_size}, {settings.context} tokens of context",
        flush=True,
    )
    load = partial(Engine, device=device, dtype=settings.dtype, runtime=settings.runtime)
    workload = Workload(settings.context, settings.new_tokens, settings.batch_size, settings.sampling)
    timings = list(time_steps(model, load, workload, settings.repeats))
    rows = [[t.mode, str(t.rows), f"{t.step_seconds * 1e3:.3f}", f"{t.tokens_per_pass:.2f}"] for t in timings]
    print(to_markdown(Table(["decode", "rows", "step, ms", "tokens a pass"], rows)))
    plain = timings[0]
    rate = settings.batch_size / plain.step_seconds
    print(f"Plain decoding: {rate:,.1f} tok/s. Prefill: {plain.prefill_seconds * 1e3:,.1f} ms")
    if device.type == "cuda":
        print(f"Peak GPU memory in tensors: {torch.cuda.max_memory_allocated(device) / 1e9:.2f} GB")


def main() -> None:
    run_command("bench", BenchSettings, run)
