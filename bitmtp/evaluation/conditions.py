"""What an evaluation records about how it ran. A run resumes only under the same conditions."""

from typing import Any

from bitmtp.devices import describe_device
from bitmtp.engine.sampling import Sampling
from bitmtp.evaluation.answers import Answerer
from bitmtp.evaluation.published import altered_files
from bitmtp.evaluation.results import PROMPT_VERSION, installed_versions
from bitmtp.evaluation.settings import EvalSettings
from bitmtp.evaluation.task import Item, Task, hash_items, one_or_all
from bitmtp.files import hash_files
from bitmtp.models.checkpoint import Checkpoint


def describe_inputs(checkpoint: Checkpoint, task: Task, items: list[Item], settings: EvalSettings) -> dict[str, Any]:
    """The conditions known before the engine loads. The model is hashed, since training rewrites its folder."""
    source, model = checkpoint.source, checkpoint.model
    files = sorted(set(source.defining_files()))
    weights = [file for file in files if file.suffix == ".safetensors" or file == source.path]
    thinking = {"thinking": settings.model.thinking}
    return {
        "task": task.name,
        "n": sum(item.repeat == 0 for item in items),
        "samples": len(items),
        "limit": settings.limit,
        "model": source.name,
        "weights_hash": hash_files(weights),
        "config_hash": hash_files(file for file in files if file not in weights),
        "quantization": model.quantization and model.quantization.model_dump(),
        "prompt_version": PROMPT_VERSION,
        "task_kind": settings.task["kind"],
        "protocol": task.model_dump(),
        "resolved": task.resolved(items),
        "sampling": _sampling(items, settings),
        "data_hash": hash_items(items),
        "requested": settings.model_dump(include={"decode", "batch_size", "dtype", "runtime"}) | thinking,
    }


def describe_run(checkpoint: Checkpoint, answerer: Answerer, settings: EvalSettings) -> dict[str, Any]:
    engine = answerer.engine
    model, config = engine.model, engine.model.architecture.config
    return {
        "decode": answerer.mode.name,
        "revision": checkpoint.source.revision,
        "stage": _stage(checkpoint),
        "shape": f"{config.model_type}, {config.num_hidden_layers} layers of {config.hidden_size}",
        "origin": model.origin and model.origin.model_dump(),
        "drafting": model.drafting and model.drafting.model_dump(),
        **engine.chat.conditions(),
        "mode": answerer.mode.model_dump(),
        "altered_files": altered_files(answerer.task, settings.data_dir),
        "cut_prompts": answerer.cut_prompts,
        "batch_size": answerer.batch_size,
        "hardware": describe_device(engine.device),
        "dtype": engine.dtype,
        "runtime": engine.runtime.model_dump(),
        "versions": installed_versions(),
    }


def _sampling(items: list[Item], settings: EvalSettings) -> dict[str, Any] | None:
    """The user's sampling settings if they set a temperature, else the task's. None for greedy decoding."""
    used = [settings.sampling if settings.temperature else item.sampling for item in items if not item.likelihoods]
    if not any(sampling.temperature for sampling in used):
        return None
    values = {key: one_or_all(getattr(sampling, key) for sampling in used) for key in Sampling.model_fields}
    return values | {"seed": settings.seed}


def _stage(checkpoint: Checkpoint) -> str | None:
    """The model's stage in the paper's recipe: original, sft or mtp. None for a packed export, which does not say."""
    model, marker = checkpoint.model, checkpoint.marker
    if model.drafting:
        return "mtp"
    if (marker and marker.storage == "grid") or (model.origin and model.origin.name.endswith("-SFT")):
        return "sft"  # only training writes folders with storage="grid"
    return None if marker else "original"
