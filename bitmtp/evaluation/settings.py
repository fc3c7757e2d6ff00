"""The evaluation config, checked. The defaults and their meaning are in configs/."""

from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt

from bitmtp.engine.modes import Mode
from bitmtp.models.source import ModelSettings
from bitmtp.schema import Schema


class EngineSettings(Schema):
    """What every command that decodes is given."""

    model: ModelSettings
    device: str | None
    dtype: Literal["bfloat16", "float32"] | None


class EvalSettings(EngineSettings):
    decode: Mode | None = None
    task: dict[str, Any]
    limit: PositiveInt | None
    max_new_tokens: PositiveInt | None
    data_dir: Path | None
    out: Path
