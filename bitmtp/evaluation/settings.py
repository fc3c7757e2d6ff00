"""The schema of the evaluation config. Its defaults and their meanings are in configs/eval.yaml."""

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
