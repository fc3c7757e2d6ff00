"""Compiling a kernel, and calling it on tensors."""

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
    kernel = numba.njit(error_model="numpy", **options)(function)  # a check for division by zero would stop SIMD
    with suppress(RuntimeError):
        kernel.enable_caching()
    return kernel


compiled_in_any_order = partial(compiled, fastmath={"reassoc", "contract"})  # its sums may be regrouped
threaded = partial(compiled, parallel=True)


def run(kernel: Callable[..., np.ndarray], *tensors: Any) -> Tensor:
    """On as many threads as PyTorch uses."""
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    if torch.get_num_threads() != threads:  # Numba's start resets the OpenMP pool that it shares with PyTorch
        torch.set_num_threads(threads)
    return run_serially(kernel, *tensors)


def run_serially(kernel: Callable[..., Any], *arguments: Tensor | float) -> Any:
    """Tensors go in as arrays, and the array or arrays that it returns come out as tensors."""
    out = kernel(*[given.contiguous().numpy() if isinstance(given, Tensor) else given for given in arguments])
    return tuple(map(torch.from_numpy, out)) if isinstance(out, tuple) else torch.from_numpy(out)
