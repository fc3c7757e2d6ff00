"""Dependent launch: on Hopper, a kernel starts and fetches its constants while earlier ones still run.

A kernel may load what no kernel of the pass writes (weights, the row plan, keys of earlier passes) at once. It
calls `wait_for_inputs` before it reads anything else or writes at all. `embed` opens a pass with an ordinary
launch, so the row plan is complete before any of them starts.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Card(NamedTuple):
    """All that the kernels' shapes take from the GPU."""

    multiprocessors: int
    dependent_launch: bool


@cache
def card() -> Card:
    if INTERPRETED:
        return Card(132, dependent_launch=False)  # an H100's shapes
    properties = torch.cuda.get_device_properties()
    return Card(properties.multi_processor_count, dependent_launch=properties.major >= 9)


def launch(kernel: triton.JITFunction, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    early = card().dependent_launch
    kernel[grid](*args, EARLY=early, launch_pdl=early, **options)


@triton.jit
def let_next_start(EARLY: tl.constexpr) -> None:
    if EARLY:
        gdc_launch_dependents()


@triton.jit
def wait_for_inputs(EARLY: tl.constexpr) -> None:
    if EARLY:
        gdc_wait()


@triton.jit
def prefetch(addresses: tl.tensor) -> None:
    """A hint to bring these into the L2 cache."""
    if not INTERPRETED:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [addresses], tl.int32, is_pure=False, pack=1
        )
