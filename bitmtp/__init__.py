"""Ternary language models that draft several tokens at once."""

from typing import TYPE_CHECKING, Any

from bitmtp.errors import BitMTPError

if TYPE_CHECKING:
    from bitmtp.engine.engine import Engine

__all__ = ["BitMTPError", "Engine"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` does not wait for PyTorch.
    if name == "Engine":
        from bitmtp.engine.engine import Engine

        return Engine
    raise AttributeError(f"module 'bitmtp' has no attribute {name!r}")
