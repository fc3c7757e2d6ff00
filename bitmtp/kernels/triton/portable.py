"""Compiling functions that also run on the host, so that their logic is written once."""

from collections.abc import Callable, Sequence
from functools import cache
from types import FunctionType
from typing import Any

import triton
import triton.language as tl

from bitmtp.kernels.triton.launch import launch, let_next_start, wait_for_inputs


def for_each_sequence(
    function: Callable[..., Any], constants: object, inputs: Sequence[Any], outputs: Sequence[Any], warps: int = 4
) -> None:
    def sized(record: Any) -> tuple[Any, ...]:
        """Each field with its size, or 0 for a scalar."""
        return tuple((field, tl.constexpr(field.shape[1] if field.dim() == 2 else 0)) for field in record)

    records = tuple((tl.constexpr(type(record)), sized(record)) for record in inputs)
    launch(
        _each_sequence_kernel, (len(inputs[0][0]),), records, tuple(map(sized, outputs)), for_triton(function),
        constants, num_warps=warps,
    )  # fmt: skip


@cache
def for_triton(function: Callable[..., Any]) -> triton.JITFunction:
    """The function and those of its module, with `triton.language` in the place of NumPy."""
    scope = function.__globals__ | {"xp": tl}
    for name, value in function.__globals__.items():
        if isinstance(value, FunctionType) and value.__module__ == function.__module__:
            scope[name] = triton.jit(FunctionType(value.__code__, scope))
        elif isinstance(value, FunctionType) and "xp" in value.__globals__:
            scope[name] = for_triton(value)
        elif isinstance(value, type) and not issubclass(value, tuple):  # Triton looks up annotations too
            scope[name] = tl.constexpr(value)
    return scope[function.__name__]


@triton.jit
def _load(field: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    if SIZE == 0:
        values = tl.load(field + tl.program_id(0))
    else:
        lane = tl.arange(0, triton.next_power_of_2(SIZE))
        values = tl.load(field + tl.program_id(0) * SIZE + lane, mask=lane < SIZE, other=0)
    return values.to(tl.int32) if values.dtype == tl.int64 else values


@triton.jit
def _store(field: tl.tensor, SIZE: tl.constexpr, values: tl.tensor) -> None:
    if SIZE == 0:
        tl.store(field + tl.program_id(0), values)
    else:
        lane = tl.arange(0, values.shape[0])
        tl.store(field + tl.program_id(0) * SIZE + lane, values, mask=lane < SIZE)


@triton.jit
def _each_sequence_kernel(
    inputs: tl.tuple, outputs: tl.tuple, FUNCTION: tl.constexpr, CONSTANTS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(PDL)
    wait_for_inputs(PDL)
    results = FUNCTION(*[record[0](*[_load(*field) for field in record[1]]) for record in inputs], CONSTANTS)
    tl.debug_barrier()  # an output may be an input, which another warp has yet to load
    for i in tl.static_range(len(outputs)):
        for j in tl.static_range(len(outputs[i])):
            _store(*outputs[i][j], results[i][j])
