"""Ternary language models that draft several tokens at once."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bitmtp.errors import BitMTPError

if TYPE_CHECKING:
    from bitmtp.engine.engine import Engine
    from bitmtp.engine.request import Request
    from bitmtp.engine.sampling import Sampling

__all__ = ["BitMTPError", "Engine", "Request", "Sampling"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` does not wait for PyTorch.
    if name in __all__:
        return getattr(import_module("bitmtp.engine.engine"), name)
    raise AttributeError(f"module 'bitmtp' has no attribute {name!r}")
