"""How a step is carried out on this hardware, and whether it fits at all. None of it changes the gradients."""

import math
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar, cast

import psutil
import torch
from torch import Tensor

from bitmtp.errors import BitMTPError
from bitmtp.models.architecture import Architecture
from bitmtp.models.drafter import drafter_shapes
from bitmtp.training.runs import RESUME
from bitmtp.training.settings import DrafterSettings, ObjectiveSettings, TrainSettings

Function = TypeVar("Function", bound=Callable[..., Any])
WORTH_COMPILING = 10e6  # parameters; a smaller model's run is over sooner
LARGE_MODEL = 500e6  # parameters
OPTIMISER_BYTES = 16  # a parameter: its latent, its gradient and two moments, in fp32
RESUME_BYTES, MODEL_BYTES = 12, 2  # a parameter, on disk
CHUNK_LOGITS = 1 << 29  # held at a time
USABLE_MEMORY = 0.88
USUAL_DRAFTER = DrafterSettings(layers=3, drafts=1, blocks=1)  # for its size
MIN_MICRO_BATCH = 4096  # rows
MAX_MICRO_BATCH, MAX_MICRO_BATCH_IF_LARGE = 65536, 16384  # more would gain nothing


@dataclass(frozen=True)
class ExecutionPlan:
    device: torch.device
    compile: bool
    micro_batch_rows: int
    gradient_checkpointing: bool

    @property
    def dtype(self) -> torch.dtype:
        return _dtype(self.device)

    @property
    def sparse(self) -> bool:
        """FlexAttention needs the compiler, and has no backward pass on a CPU."""
        return self.compile and self.device.type == "cuda"

    def compiled(self, function: Function) -> Function:
        return cast(Function, _compiled(function)) if self.compile else function


def make_plan(settings: TrainSettings, architecture: Architecture, device: torch.device, ranks: int) -> ExecutionPlan:
    """What the settings leave open is chosen to fit the card."""
    options, large = settings.trainer, architecture.parameters > LARGE_MODEL
    on_gpu, recompute = device.type == "cuda", False if settings.objective.drafter else options.gradient_checkpointing
    compiles = (on_gpu and architecture.parameters > WORTH_COMPILING) if options.compile is None else options.compile
    if not (on_gpu and compiles):
        rows = options.micro_batch_rows or MIN_MICRO_BATCH
        return ExecutionPlan(device, compiles, rows, large if recompute is None else recompute)

    card, shards = torch.cuda.get_device_properties(device).total_memory, ranks if options.strategy == "fsdp" else 1
    states = _state_bytes(settings.objective, architecture, device)
    spare = USABLE_MEMORY * card - states / shards - _head_bytes(architecture, CHUNK_LOGITS)
    kept, recomputed = _activation_bytes(settings.objective, architecture)
    if recompute is None:
        blocks = settings.objective.coverage if settings.objective.drafts else 0
        longest = min(settings.data.max_length, architecture.context) * (1 + blocks)
        recompute = spare < kept * max(longest, options.micro_batch_rows or 0)
    fitting = int(spare / (recomputed if recompute else kept)) // 1024 * 1024
    rows = min(max(fitting, MIN_MICRO_BATCH), MAX_MICRO_BATCH_IF_LARGE if large else MAX_MICRO_BATCH)
    return ExecutionPlan(device, True, options.micro_batch_rows or rows, recompute)


def require_memory(settings: TrainSettings, architecture: Architecture, device: torch.device, ranks: int) -> None:
    """Refuses a run that no micro-batch could make fit, and says what would."""
    memory, on_gpu = free_memory(device), device.type == "cuda"
    rows = min(settings.trainer.micro_batch_rows or MIN_MICRO_BATCH, MIN_MICRO_BATCH)
    logits = min(rows * architecture.config.vocab_size, CHUNK_LOGITS)
    working = _head_bytes(architecture, logits) + rows * _activation_bytes(settings.objective, architecture)[1]
    states = _state_bytes(settings.objective, architecture, device)
    shards = ranks if settings.trainer.strategy == "fsdp" else 1
    if (needed := states / shards + working) <= memory:
        return
    ways = []
    if (
        _state_bytes(settings.objective.model_copy(update={"hold": 0}), architecture, device) / shards + working
        <= memory
    ):
        ways.append("objective.hold=0")
    if on_gpu and not settings.objective.drafter and working < USABLE_MEMORY * memory:
        ways.append(f"trainer=fsdp on {int(states / (USABLE_MEMORY * memory - working)) + 1} such GPUs")
    as_drafter = settings.objective.model_copy(update={"drafter": USUAL_DRAFTER})
    if not settings.objective.drafter and _state_bytes(as_drafter, architecture, device) + working <= memory:
        ways.append("objective=drafter, which leaves the model frozen")
    ways.append(f"a GPU of {needed / USABLE_MEMORY / 1e9:,.0f} GB")
    ways.append(f"a model of about {architecture.parameters * USABLE_MEMORY * memory / needed / 1e6:,.0f}M parameters")
    raise BitMTPError(
        f"training {architecture.parameters / 1e6:,.0f}M parameters needs at least {needed / 1e9:,.1f} GB, and this "
        f"{'GPU has' if on_gpu else 'machine has'} {memory / 1e9:,.1f} GB. What would fit: {', or '.join(ways)}"
    )


def require_disk(settings: TrainSettings, architecture: Architecture, checkpoints: int = 1) -> None:
    """Each checkpoint is written beside the last before it replaces it."""
    folder = next(path for path in (settings.out, *settings.out.resolve().parents) if path.exists())
    if not os.access(folder, os.W_OK):
        raise BitMTPError(f"cannot write to {folder}; choose another out=")
    largest = RESUME_BYTES if settings.trainer.keep_latents else MODEL_BYTES
    first = 0 if (settings.out / RESUME).exists() else MODEL_BYTES + RESUME_BYTES * settings.trainer.keep_latents
    trained = _trained_parameters(settings.objective, architecture)
    needed = trained * (first + largest if first and checkpoints > 1 else first or largest)
    needed += MODEL_BYTES * architecture.parameters if first and settings.objective.drafter else 0  # the model's copy
    if needed > (free := shutil.disk_usage(folder).free):
        smaller = f", or pass trainer.keep_latents=false to save {architecture.parameters * MODEL_BYTES / 1e9:,.1f} GB"
        raise BitMTPError(
            f"checkpoints need {needed / 1e9:,.1f} GB, and {folder} has {free / 1e9:,.1f} GB free: choose another out="
            + (f"{smaller} of weights alone" if settings.trainer.keep_latents else "")
        )


def out_of_memory(plan: ExecutionPlan) -> BitMTPError:
    """Names only the remedies that are left."""
    ways = [] if plan.gradient_checkpointing else ["trainer.gradient_checkpointing=true"]
    ways += [f"trainer.micro_batch_rows below {plan.micro_batch_rows}", "a lower data.max_length (a new run)"]
    return BitMTPError(f"the GPU ran out of memory: try {', '.join(ways)}, or trainer=fsdp on more GPUs")


def free_memory(device: torch.device) -> int:
    """What this process could have: on a GPU, that leaves out what others hold."""
    if device.type == "cpu":
        return psutil.virtual_memory().total
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


def any_rows(tensor: Tensor) -> Tensor:
    """Has a compiled function take any number of rows here, and just this width."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


def _dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def _trained_parameters(objective: ObjectiveSettings, architecture: Architecture) -> int:
    if not (drafter := objective.drafter):
        return architecture.parameters
    return sum(map(math.prod, drafter_shapes(architecture, drafter.layers, drafter.drafts).values()))


def _state_bytes(objective: ObjectiveSettings, architecture: Architecture, device: torch.device) -> int:
    """The optimiser's, and the networks' weights: all that FSDP shards."""
    size, frozen = _dtype(device).itemsize, architecture.parameters if objective.hold or objective.drafter else 0
    return (OPTIMISER_BYTES + size) * _trained_parameters(objective, architecture) + size * frozen


def _head_bytes(architecture: Architecture, logits: int) -> int:
    """The head's padded copy and its gradients, and a few bfloat16 copies of a chunk of logits."""
    return 8 * architecture.config.vocab_size * architecture.config.hidden_size + 6 * logits


def _activation_bytes(objective: ObjectiveSettings, architecture: Architecture) -> tuple[int, int]:
    """For a row: held by every layer, or with gradient checkpointing, only their inputs and the layers at work."""
    config = architecture.config
    layer = 16 * config.hidden_size + 8 * config.intermediate_size
    if objective.drafter:  # nothing is recomputed; its inputs, attention and selector take about three more layers'
        return ((objective.drafter.layers + 3) * layer,) * 2
    return config.num_hidden_layers * layer, config.num_hidden_layers * 2 * config.hidden_size + 3 * layer


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True)
