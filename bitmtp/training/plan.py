"""Choosing compilation, micro-batch size and gradient checkpointing for the hardware. None changes the gradients."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from bitmtp.errors import BitMTPError
from bitmtp.models.architecture import Architecture
from bitmtp.training.resources import (
    CHUNK_LOGITS,
    MIN_MICRO_BATCH,
    USABLE_MEMORY,
    activation_bytes,
    head_bytes,
    network_dtype,
    state_bytes,
    will_compile,
)
from bitmtp.training.settings import TrainSettings

Function = TypeVar("Function", bound=Callable[..., Any])
LARGE_MODEL = 500e6  # parameters
MAX_MICRO_BATCH, MAX_MICRO_BATCH_IF_LARGE = 65536, 16384  # rows; more would gain nothing


@dataclass(frozen=True)
class ExecutionPlan:
    device: torch.device
    compile: bool
    micro_batch_rows: int
    gradient_checkpointing: bool

    @property
    def dtype(self) -> torch.dtype:
        return network_dtype(self.device)

    @property
    def sparse(self) -> bool:
        """FlexAttention needs the compiler, and has no backward pass on a CPU."""
        return self.compile and self.device.type == "cuda"

    def compiled(self, function: Function) -> Function:
        return cast(Function, _compiled(function)) if self.compile else function


def make_plan(settings: TrainSettings, architecture: Architecture, device: torch.device, ranks: int) -> ExecutionPlan:
    """Settings that are null are chosen to fit the GPU."""
    options, large = settings.trainer, architecture.parameters > LARGE_MODEL
    on_gpu, recompute = device.type == "cuda", False if settings.objective.drafter else options.gradient_checkpointing
    compiles = will_compile(settings, architecture, device)
    if not (on_gpu and compiles):
        rows = options.micro_batch_rows or MIN_MICRO_BATCH
        return ExecutionPlan(device, compiles, rows, large if recompute is None else recompute)

    card, shards = torch.cuda.get_device_properties(device).total_memory, ranks if options.strategy == "fsdp" else 1
    states = state_bytes(settings.objective, architecture, device)
    spare = USABLE_MEMORY * card - states / shards - head_bytes(architecture, CHUNK_LOGITS)
    kept, recomputed = activation_bytes(settings.objective, architecture)
    if recompute is None:
        blocks = settings.objective.coverage if settings.objective.drafts else 0
        longest = min(settings.data.max_length, architecture.context) * (1 + blocks)
        recompute = spare < kept * max(longest, options.micro_batch_rows or 0)
    fitting = int(spare / (recomputed if recompute else kept)) // 1024 * 1024
    rows = min(max(fitting, MIN_MICRO_BATCH), MAX_MICRO_BATCH_IF_LARGE if large else MAX_MICRO_BATCH)
    return ExecutionPlan(device, True, options.micro_batch_rows or rows, recompute)


def out_of_memory(settings: TrainSettings, plan: ExecutionPlan) -> BitMTPError:
    """The out-of-memory error, suggesting only the remedies that are not already in use."""
    ways = [f"trainer.micro_batch_rows below {plan.micro_batch_rows}", "a lower data.max_length (a new run)"]
    if not settings.objective.drafter:
        ways += ["trainer.gradient_checkpointing=true"] * (not plan.gradient_checkpointing)
        ways += ["trainer=fsdp on more GPUs"]
    return BitMTPError(f"the GPU ran out of memory: try {'; '.join(ways)}")


def any_rows(tensor: Tensor) -> Tensor:
    """Marks the first dimension as dynamic for torch.compile, and leaves the others static."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True)
