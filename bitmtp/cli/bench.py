"""`bitmtp-bench`: the time of a whole step in each mode."""

from pydantic import PositiveInt

from bitmtp.cli.command import run_command
from bitmtp.cli.models import open_checkpoint
from bitmtp.errors import BitMTPError
from bitmtp.evaluation.results import markdown_table
from bitmtp.evaluation.settings import EngineSettings


class BenchSettings(EngineSettings):
    block_size: int
    context: PositiveInt
    new_tokens: PositiveInt
    repeats: PositiveInt


def run(settings: BenchSettings) -> None:
    import torch

    from bitmtp.devices import describe_device
    from bitmtp.engine.engine import Engine
    from bitmtp.evaluation.benchmark import benchmarked_modes, time_mode
    from bitmtp.models.architecture import Architecture
    from bitmtp.models.model import new_quantization, random_model

    chosen = settings.model
    if chosen.path:
        model = open_checkpoint(chosen.path, chosen).model
    elif chosen.shape:
        architecture = Architecture.from_dict(chosen.shape)
        model = random_model(architecture, new_quantization(architecture, chosen), settings.block_size)
    else:
        raise BitMTPError("name a model config that has a shape, or pass model.path=FOLDER")
    engine = Engine(model, None, settings.device, settings.dtype)
    print(
        f"{chosen.path or 'Random weights'}, {model.architecture.parameters / 1e6:,.0f}M parameters, on "
        f"{describe_device(engine.device)}; batch 1, {settings.context} tokens of context"
    )
    table = [["decode", "rows", "step, ms", "steps/s"]]
    for mode in benchmarked_modes(engine):
        timing = time_mode(engine, mode, settings.context, settings.new_tokens, settings.repeats)
        table.append(
            [
                mode.name,
                str(timing.rows),
                f"{timing.step_seconds * 1e3:.3f}",
                f"{1 / timing.step_seconds:,.1f}",
            ]
        )
    print(markdown_table(table))
    print(f"Prefill: {timing.prefill_seconds * 1e3:.1f} ms")
    if engine.device.type == "cuda":
        print(f"Peak GPU memory in tensors: {torch.cuda.max_memory_allocated(engine.device) / 1e9:.2f} GB")


def main() -> None:
    run_command("bench", BenchSettings, run)
