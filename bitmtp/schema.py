"""The base of every settings group and stored record."""

import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, ImportString, TypeAdapter, ValidationError

from bitmtp.errors import BitMTPError, one_line

BlockSize = Annotated[int, Field(ge=2, le=64)]  # the same limits for settings and for checkpoints
DraftCount = Annotated[int, Field(ge=1, le=15)]  # a tree must be less deep than attention's shortest chunk is long


class Schema(BaseModel):
    """Checked when made, immutable after, and strict about unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


S = TypeVar("S", bound=Schema)
T = TypeVar("T")


def checked(schema: type[S], **values: Any) -> S:
    """For the Python API, where bad input raises our error and not pydantic's."""
    try:
        return schema(**values)
    except ValidationError as error:
        raise BitMTPError(one_line(error)) from None


def require_choice(name: str, value: object, literal: Any) -> None:
    if value not in get_args(literal):
        raise BitMTPError(f"{name} must be {' or '.join(get_args(literal))}, not {value!r}")


def look_in_working_directory(name: str) -> None:
    """Lets `name` be imported from there. The folder joins the path only if a user names a module that it holds."""
    module = name.partition(".")[0]
    if module.isidentifier() and PathFinder.find_spec(module, [here := str(Path.cwd())]) and not find_spec(module):
        sys.path.append(here)


def named_class(setting: str, name: str, base: type[T]) -> type[T]:
    """How a config brings in a researcher's own task or objective."""
    look_in_working_directory(name)
    try:
        found = TypeAdapter[Any](ImportString).validate_python(name)
    except ValidationError as error:
        raise BitMTPError(f"{setting}{one_line(error)}") from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise BitMTPError(f"{setting} must name a subclass of {base.__name__}, not {name}")
    return found
