"""Calling a threaded kernel on tensors."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor


def compiled(function: Callable[..., Any], **options: Any) -> Any:
    """Kept on disk, unless both the package and the user's cache are read-only, which Numba would refuse."""
    kernel = numba.njit(**options)(function)
    with suppress(RuntimeError):
        kernel.enable_caching()
    return kernel


threaded = partial(compiled, parallel=True)
threaded_in_any_order = partial(threaded, fastmath={"reassoc", "contract"})


def run(kernel: Callable[..., np.ndarray], *tensors: Any) -> Tensor:
    """On as many threads as PyTorch uses."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    if torch.get_num_threads() != threads:  # Numba's start resets the OpenMP pool that it shares with PyTorch
        torch.set_num_threads(threads)
    return torch.from_numpy(kernel(*(tensor.contiguous().numpy() for tensor in tensors)))


@numba.njit(inline="always")
def dot(a: np.ndarray, b: np.ndarray) -> np.float32:
    total = np.float32(0)
    for k in range(len(a)):
        total += a[k] * np.float32(b[k])
    return total
