"""The base of every settings group and stored record."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from bitmtp.errors import BitMTPError, one_line

BlockSize = Annotated[int, Field(ge=2, le=64)]  # the same limits for settings and for checkpoints


class Schema(BaseModel):
    """Checked when made, immutable after, and strict about unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


S = TypeVar("S", bound=Schema)


def checked(schema: type[S], **values: Any) -> S:
    """For the Python API, where bad input raises our error and not pydantic's."""
    try:
        return schema(**values)
    except ValidationError as error:
        raise BitMTPError(one_line(error)) from None
