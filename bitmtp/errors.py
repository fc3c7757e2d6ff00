"""The error that bad input raises."""

from textwrap import shorten

from pydantic import ValidationError

from bitmtp.text import escape_terminal


class BitMTPError(ValueError):
    """Something that the user can put right. The message names the cause in one line."""


class AlreadyDone(BitMTPError):
    """The folder holds this very job, finished. A sweep that is run again passes over it."""


def one_line(error: BaseException) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        if first["type"] == "value_error":  # one of our own checks
            return str(first["ctx"]["error"])
        given = "" if first["type"] == "missing" else f" (got {first['input']!r})"
        return f"{'.'.join(map(str, first['loc']))}: {first['msg']}{given}"
    return escape_terminal(" ".join(str(error).split())) or type(error).__name__


def briefly(error: BaseException) -> str:
    """A library's complaint, short enough to quote in ours."""
    return shorten(one_line(error), 240)
