"""The evaluation config, checked. The defaults and their meaning are in configs/."""

from pathlib import Path
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from bitmtp.engine.modes import Mode
from bitmtp.engine.runtime import Runtime
from bitmtp.engine.sampling import Sampling
from bitmtp.models.source import ModelSettings
from bitmtp.tracking import LoggerSettings


class EngineSettings(Sampling):
    """What every command that decodes is given."""

    model: ModelSettings
    device: str | None
    dtype: Literal["bfloat16", "float32"] | None
    runtime: Runtime

    @property
    def sampling(self) -> Sampling:
        return Sampling(temperature=self.temperature, top_k=self.top_k, top_p=self.top_p)


class EvalSettings(EngineSettings):
    decode: Mode | None = None
    task: dict[str, Any]
    limit: PositiveInt | None
    max_new_tokens: PositiveInt | None
    data_dir: Path | None
    batch_size: PositiveInt
    seed: NonNegativeInt
    score: bool
    logger: LoggerSettings
    out: Path
