"""The training config, checked. The defaults and their meaning are in configs/."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from bitmtp.data.settings import EMBEDDED, DataSettings
from bitmtp.models.settings import ModelSettings
from bitmtp.schema import BlockSize, Schema
from bitmtp.tracking import LoggerSettings

USUAL_RECIPE = {"batch_size": 32, "clip": 1.0}
EMBEDDED_EPOCHS = 3.0


class ObjectiveSettings(Schema):
    """The defaults here are what `sft` and `mtp` leave out."""

    name: str
    kind: str | None = None  # a subclass of `Objective`
    options: dict[str, Any] = Field(default_factory=dict)  # for that class
    block_size: BlockSize | None = None
    coverage: float = Field(default=1.0, gt=0, le=8)
    mask_token: str | None = None
    regenerate: NonNegativeInt = 0
    hold: NonNegativeFloat = 0.0
    sharpness: float | None = Field(default=None, gt=0, le=100)
    reach: bool = False

    @property
    def drafts(self) -> bool:
        return self.name != "sft"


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
        data, recipe = self.data.model_dump(), USUAL_RECIPE | {"epochs": 1.0}
        if not data["path"] and self.model.path and self.model.default_data:
            data |= self.model.default_data | {key: data[key] for key in ("name", "limit") if data[key]}
            recipe |= self.model.default_trainer or {}
        elif data["path"] in (None, "", EMBEDDED):
            data["path"], recipe["epochs"] = EMBEDDED, EMBEDDED_EPOCHS
        given = self.trainer.model_dump()
        trainer: dict[str, Any] = given | {key: value for key, value in recipe.items() if given.get(key) is None}
        return self.model_copy(update={"data": DataSettings(**data), "trainer": TrainerSettings(**trainer)})
