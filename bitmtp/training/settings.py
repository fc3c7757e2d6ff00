"""The schema of the training config. Defaults are in configs/, and every null there is resolved in this module."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from bitmtp.data.settings import EMBEDDED, DataSettings
from bitmtp.models.settings import ModelSettings
from bitmtp.schema import BlockSize, DraftCount, Schema
from bitmtp.tracking import LoggerSettings

StartKind = Literal["random", "float", "ternary", "frozen"]

USUAL_RECIPE = {"batch_size": 32, "clip": 1.0, "epochs": 1.0}
DRAFTER_RECIPE = {"batch_size": 64, "clip": 1.0, "epochs": 6.0}
EMBEDDED_EPOCHS = 3.0
PAPER_BLOCK_SIZE = 8
# A ternary model is fine-tuned at the paper's rate. Other models must learn their ternary codes, and need higher rates.
LEARNING_RATES = {"ternary": 2e-5, "float": 5e-4}
RATES_TIMES_WIDTH = {"random": 0.3, "frozen": 1.2}  # divided by the hidden size; "frozen" is a drafter's
# Validating an example costs about a third of training on it, so validation takes 1.3% of a long run.
TRAINED_PER_VALIDATED, FEWEST_STEPS_BETWEEN = 25, 100


class DrafterSettings(Schema):
    layers: PositiveInt
    drafts: DraftCount
    blocks: PositiveInt


class ObjectiveSettings(Schema):
    """The defaults turn off the features that the `sft` and `mtp` configs do not mention."""

    name: str
    kind: str | None = None  # a subclass of `Objective`
    options: dict[str, Any] = Field(default_factory=dict)  # free-form settings for that subclass
    block_size: BlockSize | None = None
    coverage: float = Field(default=1.0, gt=0, le=8)
    mask_token: str | None = None
    regenerate: NonNegativeInt = 0
    hold: NonNegativeFloat = 0.0
    sharpness: float | None = Field(default=None, gt=0, le=100)
    reach: bool = False
    drafter: DrafterSettings | None = None  # if set, the model is frozen and only `regenerate` above applies

    @property
    def drafts(self) -> bool:
        """Whether the model itself learns mask blocks."""
        return self.name != "sft" and not self.drafter

    @property
    def learns_from_start(self) -> bool:
        return bool(self.regenerate or self.hold or self.drafter)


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
    keep_latents: bool
    strategy: Literal["single", "ddp", "fsdp"]
    devices: PositiveInt | None
    micro_batch_rows: PositiveInt | None
    gradient_checkpointing: bool | None
    compile: bool | None
    log_every: PositiveInt
    validate_every: PositiveInt | None
    checkpoint_every: PositiveInt
    checkpoint_minutes: PositiveFloat | None


@dataclass(frozen=True)
class Schedule:
    """The trainer's settings, with every null resolved."""

    steps: int
    batch_size: int
    peak_learning_rate: float
    warmup_steps: int
    decays: bool
    clip: float
    validate_every: int

    def learning_rate(self, step: int) -> float:
        if step < self.warmup_steps:
            return self.peak_learning_rate * (step + 1) / self.warmup_steps
        left = (self.steps - step) / max(self.steps - self.warmup_steps, 1)
        return self.peak_learning_rate * (left if self.decays else 1)


class TrainSettings(Schema):
    model: ModelSettings
    data: DataSettings
    objective: ObjectiveSettings
    trainer: TrainerSettings
    callbacks: dict[str, dict[str, Any] | None]
    task: dict[str, Any] | None = None  # what `callbacks=task` scores
    logger: LoggerSettings
    device: str | None
    seed: int = Field(ge=0, lt=2**32)
    dry_run: bool
    out: Path
    new_out: Path

    def with_recipe(self) -> Self:
        """A copy with the defaults for the data, batch size, gradient clipping and epochs filled in."""
        data, recipe = self.data.model_dump(), dict(USUAL_RECIPE)
        if not data["path"] and self.model.path and self.model.default_data:
            data |= self.model.default_data | {key: data[key] for key in ("name", "limit") if data[key]}
            recipe |= self.model.default_trainer or {}
        elif data["path"] in (None, "", EMBEDDED):
            data["path"], recipe["epochs"] = EMBEDDED, EMBEDDED_EPOCHS
        given, recipe = self.trainer.model_dump(), DRAFTER_RECIPE if self.objective.drafter else recipe
        trainer: dict[str, Any] = given | {key: value for key, value in recipe.items() if given.get(key) is None}
        return self.model_copy(update={"data": DataSettings(**data), "trainer": TrainerSettings(**trainer)})

    def schedule(self, start: StartKind, hidden_size: int, examples: int, held_out: int) -> Schedule:
        """Resolves the remaining settings, which depend on the starting model and the amount of data."""
        given = self.with_recipe().trainer
        assert given.epochs and given.batch_size and given.clip
        steps = math.ceil(given.epochs * examples / given.batch_size) if given.max_steps is None else given.max_steps
        cheap_interval = math.ceil(TRAINED_PER_VALIDATED * held_out / given.batch_size)
        return Schedule(
            steps=steps,
            batch_size=given.batch_size,
            peak_learning_rate=given.learning_rate
            or LEARNING_RATES.get(start)
            or RATES_TIMES_WIDTH[start] / hidden_size,
            warmup_steps=round(given.warmup * steps),
            decays=given.schedule == "linear" if given.schedule else start != "ternary",
            clip=given.clip,
            validate_every=given.validate_every or max(cheap_interval, FEWEST_STEPS_BETWEEN),
        )
