"""The evaluation config, checked. The defaults and their meaning are in configs/."""

from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from bitmtp.engine.modes import Mode
from bitmtp.engine.settings import EngineSettings
from bitmtp.tracking import LoggerSettings


class EvalSettings(EngineSettings):
    decode: Mode | None = None
    task: dict[str, Any]
    limit: PositiveInt | None
    max_new_tokens: PositiveInt | None
    data_dir: Path | None
    batch_size: PositiveInt | None
    seed: NonNegativeInt
    score: bool
    logger: LoggerSettings
    out: Path
