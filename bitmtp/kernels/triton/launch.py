"""Dependent launch: on Hopper, a kernel starts and fetches its constants while earlier ones still run.

Every kernel calls `let_next_start`, loads what no kernel of the pass writes (weights, the row plan), and
calls `wait_for_inputs` before it reads anything else or writes at all. `embed` opens a pass with an
ordinary launch, so the row plan is complete before any of them starts.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@cache
def has_dependent_launch() -> bool:
    return not INTERPRETED and torch.cuda.get_device_capability() >= (9, 0)


def launch(kernel: triton.JITFunction, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    early = has_dependent_launch()
    kernel[grid](*args, EARLY=early, launch_pdl=early, **options)


@triton.jit
def let_next_start(EARLY: tl.constexpr) -> None:
    if EARLY:
        gdc_launch_dependents()


@triton.jit
def wait_for_inputs(EARLY: tl.constexpr) -> None:
    if EARLY:
        gdc_wait()
