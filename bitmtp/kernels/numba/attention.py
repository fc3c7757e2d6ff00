"""Attention over the cache."""

import math

import numpy as np
import torch
from numba import prange
from torch import Tensor

from bitmtp.kernels import reference
from bitmtp.kernels.numba.threads import dot, run, threaded_in_any_order
from bitmtp.kernels.operands import Activations, Finish, Rows


def attend(queries: Tensor, rows: Rows, cache: Tensor, finish: Finish, prefill: bool) -> Activations:
    if prefill or cache.dtype != torch.float32:
        return reference.attend(queries, rows, cache, finish, prefill)
    mixed = run(_attention, queries, cache, *rows[1:])
    return reference.add_residual(mixed.flatten(1), None, finish)


@threaded_in_any_order
def _attention(
    queries: np.ndarray, cache: np.ndarray, slots: np.ndarray, positions: np.ndarray, parents: np.ndarray,
    sequences: np.ndarray,
) -> np.ndarray:  # fmt: skip
    (_, heads, size), kv_heads, width = queries.shape, cache.shape[1] // 2, slots.shape[1]
    out = np.empty_like(queries)
    for job in prange(len(sequences) * heads):
        sequence, head = job // heads, job % heads
        kv_head = head * kv_heads // heads
        keys, values = cache[sequences[sequence], kv_head], cache[sequences[sequence], kv_heads + kv_head]
        for column in range(width):
            row, parent, position = sequence * width + column, parents[sequence, column], positions[sequence, column]
            skipped = slots[sequence, column] - position  # the slots between its parent and its own block
            scores, mixed = np.empty(position + 1, np.float32), np.zeros(size, np.float32)
            for t in range(position + 1):
                scores[t] = dot(queries[row, head], keys[t + skipped * (t > parent)]) / np.float32(math.sqrt(size))
            best, weight = scores.max(), np.float32(0)
            for t in range(position + 1):
                share, value = np.exp(scores[t] - best), values[t + skipped * (t > parent)]
                weight += share
                for d in range(size):
                    mixed[d] += share * value[d]
            out[row, head] = mixed / weight
    return out
