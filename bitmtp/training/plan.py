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
MOST_ROWS, MOST_ROWS_IF_LARGE = 65536, 16384  # more would gain nothing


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
    compiles = (on_gpu and architecture.parameters > WORTH_COMPILING) if options.compile is None else options.compile
    if not (on_gpu and compiles):
        rows = options.micro_batch_rows or FEWEST_ROWS
        return Plan(device, compiles, rows, large if recompute is None else recompute)

    spare, (kept, recomputed) = _spare_bytes(settings, architecture, device, ranks), _bytes_a_row(architecture)
    if recompute is None:
        blocks = settings.objective.coverage if settings.objective.drafts else 0
        longest = min(settings.data.max_length, architecture.context) * (1 + blocks)
        recompute = spare < kept * max(longest, options.micro_batch_rows or 0)
    fitting = int(spare / (recomputed if recompute else kept)) // 1024 * 1024
    rows = min(max(fitting, FEWEST_ROWS), MOST_ROWS_IF_LARGE if large else MOST_ROWS)
    return Plan(device, True, options.micro_batch_rows or rows, recompute)


def _spare_bytes(settings: TrainSettings, architecture: Architecture, device: torch.device, ranks: int) -> float:
    """What the card has left for activations."""
    config, frozen_copy = architecture.config, 2 if settings.objective.hold else 0
    states = (STATE_BYTES + frozen_copy) * architecture.parameters
    head = 8 * config.vocab_size * config.hidden_size  # its padded copy and its gradients
    logits = 6 * CHUNK_LOGITS  # a few bfloat16 copies of a chunk
    card = torch.cuda.get_device_properties(device).total_memory
    return USABLE_MEMORY * card - states / (ranks if settings.trainer.strategy == "fsdp" else 1) - head - logits


def _bytes_a_row(architecture: Architecture) -> tuple[int, int]:
    """Held for the backward pass: by every layer, or with recomputing, only their inputs and the layers at work."""
    config = architecture.config
    layer = 16 * config.hidden_size + 8 * config.intermediate_size
    return config.num_hidden_layers * layer, config.num_hidden_layers * 2 * config.hidden_size + 3 * layer


def any_rows(tensor: Tensor) -> Tensor:
    """Has a compiled function take any number of rows here, and just this width."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True)
