"""The training config, checked. The defaults and their meaning are in configs/."""

from pathlib import Path
from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from bitmtp.data.settings import DataSettings
from bitmtp.models.source import ModelSettings
from bitmtp.schema import BlockSize, Schema
from bitmtp.tracking import LoggerSettings


class ObjectiveSettings(Schema):
    name: Literal["sft", "mtp"]
    block_size: BlockSize | None = None
    coverage: float = Field(default=1.0, gt=0, le=8)
    mask_token: str | None = None


class TrainerSettings(Schema):
    max_steps: NonNegativeInt | None
    epochs: PositiveFloat | None
    batch_size: PositiveInt
    micro_batch_rows: PositiveInt
    learning_rate: PositiveFloat | None
    schedule: Literal["constant", "linear"] | None
    warmup: float = Field(ge=0, le=1)
    weight_decay: NonNegativeFloat
    clip: PositiveFloat
    latent_spread: NonNegativeFloat
    gradient_checkpointing: bool | None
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
    out: Path
