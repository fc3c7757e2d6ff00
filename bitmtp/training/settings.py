"""The training config, checked. The defaults and their meaning are in configs/."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from bitmtp.data.settings import EMBEDDED, DataSettings
from bitmtp.models.source import ModelSettings
from bitmtp.schema import BlockSize, Schema
from bitmtp.tracking import LoggerSettings

USUAL_RECIPE = {"batch_size": 32, "clip": 1.0}
EMBEDDED_EPOCHS = 3.0


class ObjectiveSettings(Schema):
    """The defaults here are what `sft` and `mtp` leave out."""

    name: Literal["sft", "mtp", "distill"]
    block_size: BlockSize | None = None
    coverage: float = Field(default=1.0, gt=0, le=8)
    mask_token: str | None = None
    regenerate: NonNegativeInt = 0
    hold: NonNegativeFloat = 0.0
    sharpness: float | None = Field(default=None, gt=0, le=100)
    reach: bool = False


class TrainerSettings(Schema):
    max_steps: NonNegativeInt | None
    epochs: PositiveFloat | None
    batch_size: PositiveInt | None
    learning_rate: PositiveFloat | None
    schedule: Literal["constant", "linear"] | None
    warmup: float = Field(ge=0, le=1)
    weight_decay: NonNegativeFloat
    clip: PositiveFloat | None
    latent_spread: NonNegativeFloat
    strategy: Literal["single", "ddp", "fsdp"]
    devices: PositiveInt | None
    micro_batch_rows: PositiveInt | None
    gradient_checkpointing: bool | None
    compile: bool | None
    log_every: PositiveInt
    checkpoint_every: PositiveInt
    keep_latents: bool


class TrainSettings(Schema):
    model: ModelSettings
    data: DataSettings
    objective: ObjectiveSettings
    trainer: TrainerSettings
    logger: LoggerSettings
    device: str | None
    seed: int = Field(ge=0, lt=2**32)
    dry_run: bool
    out: Path
    new_out: Path

    def with_recipe(self) -> Self:
        """The data, batch size, clipping and epochs that were left open, filled in."""
        data, recipe = self.data, USUAL_RECIPE
        if not data.path and self.model.path and self.model.default_data:
            data = data.model_copy(update=self.model.default_data)
            recipe = recipe | (self.model.default_trainer or {})
        elif not data.path:
            data = data.model_copy(update={"path": EMBEDDED})
        recipe = recipe | {"epochs": EMBEDDED_EPOCHS if data.path == EMBEDDED else 1.0}
        trainer = self.trainer.model_copy(update={k: v for k, v in recipe.items() if getattr(self.trainer, k) is None})
        return self.model_copy(update={"data": data, "trainer": trainer})
