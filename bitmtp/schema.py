"""The base of every settings group and stored record."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

BlockSize = Annotated[int, Field(ge=2, le=64)]  # the same limits for settings and for checkpoints


class Schema(BaseModel):
    """Checked when made, immutable after, and strict about unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
