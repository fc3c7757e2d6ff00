"""Attention over the paged KV cache."""

import math

import numpy as np
import torch
from numba import prange
from torch import Tensor

from bitmtp.kernels import reference
from bitmtp.kernels.numba.lanes import DENSE_STRIP, weighted_sum
from bitmtp.kernels.numba.matmul import dot_products
from bitmtp.kernels.numba.rowwise import apply_norm_quant
from bitmtp.kernels.numba.softmax import softmax_terms
from bitmtp.kernels.numba.threads import compiled, run, threaded
from bitmtp.kernels.operands import PAGE, Activations, NormQuant, Rows

NONE = torch.zeros(0, 0, dtype=torch.int64)  # for a field that the rows lack


def attend(queries: Tensor, rows: Rows, cache: Tensor, norm_quant: NormQuant, prefill: bool) -> Activations:
    if prefill or cache.dtype != torch.float32:
        return reference.attend(queries, rows, cache, norm_quant, prefill)
    mixed = run(_attention, queries, cache, *(NONE if field is None else field for field in rows[1:]))
    return apply_norm_quant(mixed.flatten(1), norm_quant)


@compiled
def _slots_by_position(
    slots: np.ndarray, positions: np.ndarray, column: int, parent: int, ancestors: int
) -> np.ndarray:
    """Of the keys that a row sees. It sums them in this order, so its bits do not depend on where they lie."""
    seen = np.empty(positions[column] + 1, np.int64)
    for position in range(len(seen)):
        seen[position] = position if position <= parent else position + slots[column] - positions[column]
    for row in range(1, column + 1):
        if ancestors and ancestors >> (row - 1) & 1:
            seen[positions[row]] = slots[row]
    return seen


@threaded
def _attention(
    queries: np.ndarray, cache: np.ndarray, slots: np.ndarray, positions: np.ndarray, parents: np.ndarray,
    pages: np.ndarray, ancestors: np.ndarray, starts: np.ndarray,
) -> np.ndarray:  # fmt: skip
    heads, kv_heads, width = queries.shape[1], cache.shape[1] // 2, slots.shape[1]
    out = np.empty_like(queries)
    for job in prange(len(pages) * heads):
        sequence, head = job // heads, job % heads
        first, kv_head, table = sequence * width, head * kv_heads // heads, pages[sequence]
        start = starts[sequence, 0] if len(starts) else 0
        scores = _scores(queries[first : first + width, head], cache, table, kv_head, start, slots[sequence, -1] + 1)
        for column in range(width):
            lineage = ancestors[sequence, column] if len(ancestors) else 0
            seen = _slots_by_position(slots[sequence], positions[sequence], column, parents[sequence, column], lineage)
            _mix_values(out[first + column, head], scores[column], seen[start:], cache, table, kv_heads + kv_head)
    return out


@compiled
def _scores(queries: np.ndarray, cache: np.ndarray, table: np.ndarray, head: int, start: int, end: int) -> np.ndarray:
    """[queries, slots]: all of a sequence's rows share each read of a key."""
    end += -end % DENSE_STRIP  # a key outside a whole tile would be summed in another order
    scores = np.empty((len(queries), end), np.float32)
    for first in range(start - start % PAGE, end, PAGE):
        dot_products(scores[:, first:], queries, cache[table[first // PAGE], head, : end - first])
    return scores


@compiled
def _mix_values(
    out: np.ndarray, scores: np.ndarray, seen: np.ndarray, cache: np.ndarray, table: np.ndarray, head: int
) -> None:
    size, values = len(out), cache.reshape(-1, len(out))
    weights, rows = np.empty(len(seen), np.float32), np.empty(len(seen), np.int64)
    for t in range(len(seen)):
        slot = np.uint32(seen[t])  # unsigned, to spare the handling of negative indices
        weights[t] = scores[slot] * np.float32(1 / math.sqrt(size))
        rows[t] = (table[slot // PAGE] * cache.shape[1] + head) * PAGE + slot % PAGE
    divisor = softmax_terms(weights)
    for first in range(0, size - size % 64, 64):  # as many sums as the registers hold, then what is left
        weighted_sum(out[first:], weights, values[:, first:], rows, 64)
    for first in range(size - size % 64, size - size % 16, 16):
        weighted_sum(out[first:], weights, values[:, first:], rows, 16)
    for first in range(size - size % 16, size):
        weighted_sum(out[first:], weights, values[:, first:], rows, 1)
    for k in range(size):
        out[k] /= divisor
