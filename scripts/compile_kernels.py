"""Compile a model's kernels for a card that is not here, and check them against its shared memory.

python scripts/compile_kernels.py CARD [--tree] [OVERRIDE...], with the overrides of bitmtp-bench
"""

import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from triton.backends.compiler import GPUTarget

from bitmtp import Engine
from bitmtp.benchmark.random_weights import with_random_drafter
from bitmtp.benchmark.steps import DRAFTING
from bitmtp.engine.modes import MODES, Mode
from bitmtp.engine.sampling import GREEDY, Sampling
from bitmtp.kernels import reference
from bitmtp.models.architecture import Architecture
from bitmtp.models.model import Model, new_quantization
from bitmtp.models.settings import ModelSettings
from bitmtp.models.weight_formats import Packed
from bitmtp.quant.packing import PackedMatrix, Weight

# Generation, multiprocessors, and the KiB of shared memory that one program may have.
CARDS = {"rtx3090": (86, 82, 99), "orin-nx": (87, 8, 163), "rtx4090": (89, 128, 99), "h100": (90, 132, 227)}
LARGE_BATCH = 256
WITH_TREE = "--tree"
WIDTHS = [MODES["ar"], *(Mode(name="fused", lookahead=None, rows=rows) for rows in (16, 32, 64))]


def hollow_model(settings: ModelSettings) -> Model:
    """All its weights are zero."""
    architecture = Architecture.from_dict(settings.shape)
    scheme = new_quantization(architecture, settings)
    scale_dtype = getattr(torch, scheme.scale_dtype)

    def weights(device: torch.device) -> Iterator[tuple[str, Weight]]:
        for name, shape in architecture.shapes().items():
            if scheme.covers(name):
                [codes], [scales] = Packed(scheme).parts(name, shape).values()
                yield name, PackedMatrix(torch.zeros(codes, dtype=torch.int8), torch.zeros(scales, dtype=scale_dtype))
            else:
                yield name, torch.zeros(shape, dtype=torch.bfloat16)

    return Model(architecture, scheme, DRAFTING, (), None, weights)


def main(card: str, *overrides: str) -> None:
    with initialize_config_module("bitmtp.configs", version_base="1.3"):
        config = compose("bench", [*overrides, "model.shape.num_hidden_layers=1"])
    model = hollow_model(ModelSettings.model_validate(OmegaConf.to_container(config.model, resolve=True)))
    generation, multiprocessors, limit = CARDS[card]
    gpu = SimpleNamespace(major=generation // 10, minor=generation % 10, multi_processor_count=multiprocessors)
    gpu.shared_memory_per_multiprocessor = (limit + 1) * 1024
    driver = SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda device: 0)
    driver.get_current_target = lambda: GPUTarget("cuda", generation, 32)
    triton.runtime.driver.set_active(driver)
    compiled = set()

    def compile_only(kernel: triton.JITFunction, grid: Any) -> Any:
        return lambda *arguments, **options: compiled.add(kernel.run(*arguments, grid=grid, warmup=True, **options))

    with (
        patch.object(triton.JITFunction, "__getitem__", compile_only),
        patch.object(torch.cuda, "get_device_properties", return_value=gpu),
        patch("bitmtp.kernels.triton.compile_ahead", reference.compile_ahead),  # its own would also load the kernels
    ):
        model = with_random_drafter(model, torch.device("cpu")) if WITH_TREE in sys.argv else model
        engine = Engine(model, device="cpu", dtype=config.dtype or "bfloat16", kernels="triton")
        sampled = Sampling(temperature=1, top_k=2, top_p=0.5).stages
        passes = [(mode, 1, sampled if mode.rows == 16 else GREEDY.stages) for mode in WIDTHS]
        passes += [(MODES["ar"], LARGE_BATCH, GREEDY.stages)]
        passes += [(engine.mode("tree"), 1, GREEDY.stages)] if model.drafter else []
        engine.runner.compile(passes, with_drafter=bool(model.drafter))

    largest = max(compiled, key=lambda kernel: kernel.metadata.shared)
    size = largest.metadata.shared / 1024
    print(f"{len(compiled)} kernels for sm_{generation}. {largest.name} takes the most: {size:.0f} of {limit} KiB")
    sys.exit(size > limit)


if __name__ == "__main__":
    main(*(argument for argument in sys.argv[1:] if argument != WITH_TREE))
