"""Which model a command that does not train should use."""

from typing import TYPE_CHECKING

from bitmtp.cli.sweeps import current_sweep
from bitmtp.engine.settings import EngineSettings
from bitmtp.errors import BitMTPError
from bitmtp.models.settings import ModelSettings
from bitmtp.models.source import locate
from bitmtp.training.runs import newest_finished_model

if TYPE_CHECKING:
    from bitmtp.engine.engine import Engine
    from bitmtp.models.checkpoint import Checkpoint

PUBLISHED_DEFAULT = "VCLab-PolyU/BitMTP-Bonsai-1.7B-D8"


def choose_model(settings: ModelSettings) -> tuple[str, str]:
    """The model's path or Hub id, and a line that announces it."""
    if settings.path:
        return settings.path, f"Model: {settings.path}"
    if settings.shape:
        raise BitMTPError("this model config has no weights: train it, then pass model.path=RUN/model")
    sweep = current_sweep()
    if newest := sweep.newest_model if sweep else newest_finished_model():
        return str(newest), f"Model: {newest} (the newest finished training run)"
    return PUBLISHED_DEFAULT, f"Model: {PUBLISHED_DEFAULT} (published; no training run has finished here)"


def open_checkpoint(path: str, settings: ModelSettings) -> "Checkpoint":
    source = locate(path, settings.revision)
    from bitmtp.models.checkpoint import Checkpoint

    checkpoint = Checkpoint(source, settings.weights, settings.int8_activations, settings.thinking)
    settings.require_agreement(checkpoint.model.quantization)
    return checkpoint


def load_engine(checkpoint: "Checkpoint", settings: EngineSettings) -> "Engine":
    from bitmtp.engine.engine import Engine

    return Engine(checkpoint.model, checkpoint.chat(), **settings.engine_options)
