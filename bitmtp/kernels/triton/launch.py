"""Compiling and launching kernels.

With Hopper's programmatic dependent launch (PDL), a kernel starts while earlier ones still run. It may load what no
kernel of the pass writes (weights, the row plan, page tables, keys of earlier passes) at once. It calls
`wait_for_inputs` before it reads anything else or writes at all. `embed` opens a pass with an ordinary launch, so the
row plan is complete before any of them starts.

Programs that start early go wherever there is room, so they can pile up on a few multiprocessors.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from bitmtp.kernels.operands import EXCLUDED

NO_SCORE = tl.constexpr(EXCLUDED)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_compiling: ContextVar[dict[object, Any] | None] = ContextVar("compiling", default=None)


class Card(NamedTuple):
    """All that the kernels take from the GPU."""

    multiprocessors: int
    shared_memory: int  # bytes in each
    dependent_launch: bool


@cache
def card() -> Card:
    if INTERPRETED:
        return Card(multiprocessors=132, shared_memory=228 << 10, dependent_launch=False)
    gpu = torch.cuda.get_device_properties()
    # With TRITON_OVERRIDE_ARCH=sm86, a new card runs the code of an old one.
    generation = int((triton.knobs.runtime.override_arch or f"{gpu.major}{gpu.minor}").removeprefix("sm"))
    return Card(gpu.multi_processor_count, gpu.shared_memory_per_multiprocessor, generation >= 90)


def launch(kernel: triton.JITFunction, grid: tuple[int, ...], *args: Any, pdl: bool = True, **options: Any) -> None:
    able = card().dependent_launch
    # Fused multiply-adds decide the last bits, and Triton's default for them differs between releases.
    options |= {"PDL": able, "launch_pdl": able and pdl, "enable_fp_fusion": True}
    if (compiling := _compiling.get()) is None:
        kernel[grid](*args, **options)
        return
    # Layers repeat their launches, and Triton is slow to notice that it is already compiling one.
    kinds = (arg.dtype if isinstance(arg, Tensor) else len(arg) if isinstance(arg, tuple) else arg for arg in args)
    if (key := (kernel, grid, *kinds, *options.items())) not in compiling:
        compiling[key] = kernel.warmup(*args, grid=grid, **options)


def compile_ahead(run: Callable[[], object]) -> None:
    """Compiles on all cores, and launches nothing."""
    if INTERPRETED:
        return
    compiling: dict[object, Any] = {}

    def submit_all() -> None:
        _compiling.set(compiling)
        with triton.AsyncCompileMode(pool):
            run()

    with ThreadPoolExecutor(initializer=torch.cuda.set_device, initargs=(torch.cuda.current_device(),)) as pool:
        copy_context().run(submit_all)  # so that an interrupt leaves neither mode on
        kernels = {found.result() if isinstance(found, triton.FutureKernel) else found for found in compiling.values()}
        list(pool.map(attrgetter("run"), kernels))  # loads each, and has the C compiler build its launcher


@triton.jit
def let_next_start(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_launch_dependents()


@triton.jit
def wait_for_inputs(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_wait()


@triton.jit
def prefetch(addresses: tl.tensor) -> None:
    """A hint to bring these into the L2 cache."""
    if not INTERPRETED:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [addresses], tl.int32, is_pure=False, pack=1
        )


@triton.jit
def claim_shared_memory(BYTES: tl.constexpr, floats: tl.tensor, positive: tl.tensor) -> None:
    """Hold more than this. Triton has no way to ask, but it allots the buffers of a loop that never runs."""
    if BYTES > 0 and positive < 0:
        block, total = floats + tl.arange(0, 2048), tl.zeros((2048,), tl.float32)
        for i in tl.range(-positive, num_stages=BYTES // (2048 * 4) + 2):
            total += tl.load(block + i * 2048)
        tl.store(block, total)
