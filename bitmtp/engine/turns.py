"""An engine has one state and one cache. Threads take turns with them, and a new request displaces the last."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from bitmtp.errors import BitMTPError


class Turns:
    def __init__(self, device: torch.device) -> None:
        self.lock = threading.RLock()
        self._gpu, self._newest = device if device.type == "cuda" else -1, 0

    @contextmanager
    def begin(self) -> Iterator[int]:
        """A new request's first turn. Gives its number."""
        with self.lock:
            self._newest += 1
            with self.resume(self._newest):
                yield self._newest

    @contextmanager
    def resume(self, request: int) -> Iterator[None]:
        with self.lock, torch.no_grad(), torch.cuda.device(self._gpu):
            if request != self._newest:
                raise BitMTPError("a later request took over this engine; it serves one at a time")
            yield
