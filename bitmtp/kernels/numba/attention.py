"""Attention over the paged KV cache."""

import math

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from bitmtp.kernels import reference
from bitmtp.kernels.numba.threads import compiled, dot, run, threaded_in_any_order
from bitmtp.kernels.operands import PAGE, Activations, Finish, Rows

NONE = torch.zeros(0, 0, dtype=torch.int64)  # for a field that the rows lack


def attend(queries: Tensor, rows: Rows, cache: Tensor, finish: Finish, prefill: bool) -> Activations:
    if prefill or cache.dtype != torch.float32:
        return reference.attend(queries, rows, cache, finish, prefill)
    mixed = run(_attention, queries, cache, *(NONE if field is None else field for field in rows[1:]))
    return reference.add_residual(mixed.flatten(1), None, finish)


@compiled
def _slots_by_position(
    slots: np.ndarray, positions: np.ndarray, column: int, parent: int, ancestors: int
) -> np.ndarray:
    """Of the keys that a row sees. It sums them in this order, so its bits do not depend on where they lie."""
    seen = np.arange(positions[column] + 1)
    seen[parent + 1 :] += slots[column] - positions[column]
    for row in range(1, column + 1):
        if ancestors and ancestors >> (row - 1) & 1:
            seen[positions[row]] = slots[row]
    return seen


@njit(inline="always")
def _stored(cache: np.ndarray, table: np.ndarray, head: int, slot: int) -> np.ndarray:
    return cache[table[slot // PAGE], head, slot % PAGE]


@threaded_in_any_order
def _attention(
    queries: np.ndarray, cache: np.ndarray, slots: np.ndarray, positions: np.ndarray, parents: np.ndarray,
    pages: np.ndarray, ancestors: np.ndarray, starts: np.ndarray,
) -> np.ndarray:  # fmt: skip
    (_, heads, size), kv_heads, width = queries.shape, cache.shape[1] // 2, slots.shape[1]
    out = np.empty_like(queries)
    for job in prange(len(pages) * heads):
        sequence, head = job // heads, job % heads
        kv_head, table = head * kv_heads // heads, pages[sequence]
        for column in range(width):
            row, lineage = sequence * width + column, ancestors[sequence, column] if len(ancestors) else 0
            seen = _slots_by_position(slots[sequence], positions[sequence], column, parents[sequence, column], lineage)
            start = starts[sequence, column] if len(starts) else 0
            scores, mixed = np.empty(len(seen) - start, np.float32), np.zeros(size, np.float32)
            for t in range(len(scores)):
                key = _stored(cache, table, kv_head, seen[start + t])
                scores[t] = dot(queries[row, head], key) / np.float32(math.sqrt(size))
            best, weight = scores.max(), np.float32(0)
            for t in range(len(scores)):
                share, value = np.exp(scores[t] - best), _stored(cache, table, kv_heads + kv_head, seen[start + t])
                weight += share
                for d in range(size):
                    mixed[d] += share * value[d]
            out[row, head] = mixed / weight
    return out
