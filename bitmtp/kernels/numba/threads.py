"""Compiling a kernel, and calling it on tensors."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from zlib import crc32

import numba
import numpy as np
import torch
from torch import Tensor

from bitmtp.kernels import operands
from bitmtp.quant import activations

# Numba's disk cache notices a change in a kernel's own file, but not in the code or constants that it imports.
SOURCES = [*sorted(Path(__file__).parent.glob("*.py")), Path(operands.__file__), Path(activations.__file__)]
CHECKSUM = crc32(b"".join(map(Path.read_bytes, SOURCES)))


def compiled(function: Callable[..., Any], **options: Any) -> Any:
    """Kept on disk, unless both the package and the user's cache are read-only, which Numba would refuse."""
    function.__qualname__ += f"_{CHECKSUM:x}"  # names its files in the cache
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
