"""The base of every settings group and stored record."""

from pydantic import BaseModel, ConfigDict


class Schema(BaseModel):
    """Checked when made, immutable after, and strict about unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
