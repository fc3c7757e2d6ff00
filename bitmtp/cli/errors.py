"""Bad input ends a command with one line, and no traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper

from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from bitmtp.errors import BitMTPError, one_line

BAD_INPUT = (BitMTPError, ValidationError, HydraException, OmegaConfBaseException, OSError)


@contextmanager
def plain_errors() -> Iterator[None]:
    if isinstance(sys.stdout, TextIOWrapper):  # a pipe on Windows, for one, takes only some characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except BAD_INPUT as error:
        sys.exit(f"error: {one_line(error).partition(' Config search path:')[0]}")
    except KeyboardInterrupt:
        sys.exit(130)
