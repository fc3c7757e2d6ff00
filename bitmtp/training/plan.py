"""How a step is carried out on this hardware. None of it changes the gradients."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from bitmtp.models.architecture import Architecture
from bitmtp.training.settings import TrainSettings

Function = TypeVar("Function", bound=Callable[..., Any])
WORTH_COMPILING = 10e6  # parameters; a smaller model's run is over sooner
LARGE_MODEL = 500e6  # parameters
STATE_BYTES = 18  # a parameter: fp32 latent, gradient and two moments, and its rounded bfloat16 copy
CHUNK_LOGITS = 1 << 29  # held at a time
USABLE_MEMORY = 0.88
FEWEST_ROWS = 4096


@dataclass(frozen=True)
class Plan:
    device: torch.device
    compile: bool
    rows: int  # in a micro-batch
    recompute: bool  # a layer's activations, in the backward pass

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.device.type == "cuda" else torch.float32

    @property
    def sparse(self) -> bool:
        """FlexAttention needs the compiler, and has no backward pass on a CPU."""
        return self.compile and self.device.type == "cuda"

    def compiled(self, function: Function) -> Function:
        return cast(Function, _compiled(function)) if self.compile else function


def make_plan(settings: TrainSettings, architecture: Architecture, device: torch.device, ranks: int) -> Plan:
    """What the settings leave open is chosen to fit the card."""
    options, large = settings.trainer, architecture.parameters > LARGE_MODEL
    on_gpu, recompute = device.type == "cuda", options.gradient_checkpointing
    compiles = on_gpu and architecture.parameters > WORTH_COMPILING if options.compile is None else options.compile
    if not (on_gpu and compiles):
        return Plan(
            device, compiles, options.micro_batch_rows or FEWEST_ROWS, large if recompute is None else recompute
        )

    config = architecture.config
    states = (STATE_BYTES + 2 * bool(settings.objective.hold)) * architecture.parameters
    head = 8 * config.vocab_size * config.hidden_size + 6 * CHUNK_LOGITS
    card = torch.cuda.get_device_properties(device).total_memory
    spare = USABLE_MEMORY * card - states / (ranks if options.strategy == "fsdp" else 1) - head
    layer = 16 * config.hidden_size + 8 * config.intermediate_size  # bytes that a row leaves for the backward pass
    kept, recomputed = config.num_hidden_layers * layer, config.num_hidden_layers * 2 * config.hidden_size + 3 * layer
    if recompute is None:
        longest = min(settings.data.max_length, architecture.context) * (1 + settings.objective.coverage)
        recompute = spare < kept * max(longest, options.micro_batch_rows or 0)
    fitting = int(spare / (recomputed if recompute else kept)) // 1024 * 1024
    rows = min(max(fitting, FEWEST_ROWS), 16384 if large else 65536)  # more would gain nothing
    return Plan(device, True, options.micro_batch_rows or rows, recompute)


def any_rows(tensor: Tensor) -> Tensor:
    """Has a compiled function take any number of rows here, and just this width."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True)
