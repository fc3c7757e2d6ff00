"""What an evaluation records about how it ran. A run resumes only under the same conditions."""

import hashlib
from importlib.metadata import distributions
from itertools import islice
from typing import Any

from bitmtp.devices import describe_device
from bitmtp.evaluation.answers import Answerer
from bitmtp.evaluation.settings import EvalSettings
from bitmtp.evaluation.task import hash_items
from bitmtp.files import hash_files
from bitmtp.models.checkpoint import Checkpoint
from bitmtp.models.source import Source

PACKAGES = ("bitmtp", "torch", "triton", "transformers", "lm-eval", "evalplus", "math-verify")


def describe(checkpoint: Checkpoint, answerer: Answerer, settings: EvalSettings) -> dict[str, Any]:
    engine, task, source = answerer.engine, answerer.task, checkpoint.source
    model, config = engine.model, engine.model.architecture.config
    drawing = settings.temperature or any(item.sampling.temperature for item in answerer.items)
    template = str(engine.chat.tokenizer.chat_template).encode()
    return {
        "task": task.name,
        "decode": answerer.mode.name,
        "n": len(answerer.items),
        "limit": settings.limit,
        "model": source.name,
        "revision": source.revision,
        "weights_hash": _hash_weights(source),
        "stage": _stage(checkpoint),
        "shape": f"{config.model_type}, {config.num_hidden_layers} layers of {config.hidden_size}",
        "origin": model.origin and model.origin.model_dump(),
        "quantization": model.quantization and model.quantization.model_dump(),
        "drafting": model.drafting and model.drafting.model_dump(),
        "chat_template_hash": hashlib.sha256(template).hexdigest(),
        "mode": answerer.mode.model_dump(),
        "task_kind": settings.task["kind"],
        "protocol": task.model_dump(),
        "sampling": settings.sampling.model_dump() | {"seed": settings.seed} if drawing else None,
        "data_hash": hash_items(answerer.items),
        "cut_prompts": answerer.cut_prompts,
        "batch_size": settings.batch_size,
        "hardware": describe_device(engine.device),
        "dtype": engine.dtype,
        "runtime": settings.runtime.model_dump(),
        "versions": {name: found.version for name in PACKAGES for found in islice(distributions(name=name), 1)},
    }


def _hash_weights(source: Source) -> str:
    """A training run rewrites its model folder, so a path does not identify a model."""
    return hash_files(sorted(source.folder.glob("*.safetensors")))


def _stage(checkpoint: Checkpoint) -> str | None:
    """How far through the paper's recipe the model is. A packed export does not say."""
    model, marker = checkpoint.model, checkpoint.marker
    if model.drafting:
        return "mtp"
    if (marker and marker.storage == "grid") or (model.origin and model.origin.name.endswith("-SFT")):
        return "sft"  # only training writes our grid folders
    return None if marker else "original"
