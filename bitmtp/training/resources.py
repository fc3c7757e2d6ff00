"""Estimating a run's memory and disk use, so that one that cannot fit is refused before any slow work."""

import math
import os
import shutil

import torch

from bitmtp.devices import memory_limit, require_triton
from bitmtp.errors import BitMTPError
from bitmtp.files import require_writable
from bitmtp.models.architecture import Architecture
from bitmtp.models.drafter import drafter_shapes
from bitmtp.training.runs import RESUME
from bitmtp.training.settings import DrafterSettings, ObjectiveSettings, TrainSettings

OPTIMISER_BYTES = 16  # per parameter: its latent, its gradient and two moments, in fp32
RESUME_BYTES, MODEL_BYTES = 12, 2  # per parameter, on disk
CHUNK_LOGITS = 1 << 29  # the most logits in memory at once
USABLE_MEMORY = 0.88
WORTH_COMPILING = 10e6  # parameters; a smaller model finishes sooner without compiling
MIN_MICRO_BATCH = 4096  # rows
ANY_DRAFTER = DrafterSettings(layers=3, drafts=1, blocks=1)  # `drafts` and `blocks` hardly affect its size


def require_memory(settings: TrainSettings, architecture: Architecture, device: torch.device, ranks: int) -> None:
    """Refuses a run that would not fit even with the smallest micro-batch, and suggests what would fit."""
    memory, on_gpu, objective = memory_limit(device), device.type == "cuda", settings.objective
    rows = min(settings.trainer.micro_batch_rows or MIN_MICRO_BATCH, MIN_MICRO_BATCH)
    logits = min(rows * architecture.config.vocab_size, CHUNK_LOGITS)
    working = head_bytes(architecture, logits) + rows * activation_bytes(objective, architecture)[1]
    shards = ranks if settings.trainer.strategy == "fsdp" else 1

    def states(**changes: object) -> int:
        return state_bytes(objective.model_copy(update=changes), architecture, device)

    if (needed := states() / shards + working) <= memory:
        return
    ways = []
    if states(hold=0) / shards + working <= memory:
        ways.append("objective.hold=0")
    if states(drafter=ANY_DRAFTER) + working <= memory:  # a drafter is never sharded
        ways.append("objective=drafter, which leaves the model frozen")
    if on_gpu and not objective.drafter and working < USABLE_MEMORY * memory:
        ways.append(f"trainer=fsdp on {int(states() / (USABLE_MEMORY * memory - working)) + 1} such GPUs")
    ways.append(f"a GPU of {needed / USABLE_MEMORY / 1e9:,.0f} GB")
    ways.append(f"a model of about {architecture.parameters * USABLE_MEMORY * memory / needed / 1e6:,.0f}M parameters")
    raise BitMTPError(
        f"training {architecture.parameters / 1e6:,.0f}M parameters needs at least {needed / 1e9:,.1f} GB, and this "
        f"{'GPU has' if on_gpu else 'machine has'} {memory / 1e9:,.1f} GB. What would fit: {'; '.join(ways)}"
    )


def require_disk(settings: TrainSettings, architecture: Architecture, checkpoints: int = 1) -> None:
    folder = require_writable(settings.out)
    trained, keeps = _trained_parameters(settings.objective, architecture), settings.trainer.keep_latents
    is_new = not (settings.out / RESUME).exists()
    needed = is_new * (MODEL_BYTES * architecture.parameters + keeps * RESUME_BYTES * trained)
    if checkpoints > 1 or not is_new:  # the old and new versions of a file briefly exist together
        needed += (RESUME_BYTES if keeps else MODEL_BYTES) * trained
    if needed > (free := shutil.disk_usage(folder).free):
        raise BitMTPError(
            f"checkpoints need {needed / 1e9:,.1f} GB, and {folder} has {free / 1e9:,.1f} GB free: choose another out="
            + keeps * ", or pass trainer.keep_latents=false to save the weights alone"
        )


def will_compile(settings: TrainSettings, architecture: Architecture, device: torch.device) -> bool:
    asked = settings.trainer.compile
    return device.type == "cuda" and architecture.parameters > WORTH_COMPILING if asked is None else asked


def require_compiler(settings: TrainSettings, architecture: Architecture, device: torch.device) -> None:
    if not will_compile(settings, architecture, device):
        return
    require_triton(device, "pass trainer.compile=false")
    if device.type == "cpu" and not any(map(shutil.which, (os.environ.get("CXX", "g++"), "clang++", "cl"))):
        raise BitMTPError("trainer.compile=true needs a C++ compiler, and there is none: install g++ or set CXX")


def network_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def _trained_parameters(objective: ObjectiveSettings, architecture: Architecture) -> int:
    if not (drafter := objective.drafter):
        return architecture.parameters
    return sum(map(math.prod, drafter_shapes(architecture, drafter.layers, drafter.drafts).values()))


def state_bytes(objective: ObjectiveSettings, architecture: Architecture, device: torch.device) -> int:
    """The bytes of the optimiser's state and the networks' weights, which is what FSDP shards."""
    size, frozen = network_dtype(device).itemsize, architecture.parameters if objective.hold or objective.drafter else 0
    return (OPTIMISER_BYTES + size) * _trained_parameters(objective, architecture) + size * frozen


def head_bytes(architecture: Architecture, logits: int) -> int:
    """The bytes of the padded LM head and its gradients, and of a few bfloat16 copies of one chunk of logits."""
    return 8 * architecture.config.vocab_size * architecture.config.hidden_size + 6 * logits


def activation_bytes(objective: ObjectiveSettings, architecture: Architecture) -> tuple[int, int]:
    """The activation bytes per token, without and with gradient checkpointing."""
    config = architecture.config
    layer = 16 * config.hidden_size + 8 * config.intermediate_size
    if objective.drafter:  # never checkpointed; inputs, attention and selector take about three more layers
        return ((objective.drafter.layers + 3) * layer,) * 2
    return config.num_hidden_layers * layer, config.num_hidden_layers * 2 * config.hidden_size + 3 * layer
