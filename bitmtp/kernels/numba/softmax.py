"""The exponential, the softmax, and a row's top tokens."""

import math

import numpy as np
from torch import Tensor

from bitmtp.kernels import reference
from bitmtp.kernels.numba.threads import compiled, compiled_in_any_order, run_serially

LN2_HIGH = 355 / 512  # few bits, so that its product with an exponent is exact
EXP_SERIES = tuple(np.float32(1 / math.factorial(power)) for power in range(7, -1, -1))
EXP_RANGE = 87  # within it, fp32 holds the result as a normal number


def top_tokens(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return reference.top_tokens(scores, count) if count > 2 else run_serially(_top_tokens, scores, count)


@compiled
def exp(x: np.float32) -> np.float32:
    """To within two units in the last place. Unlike the C library's, it lets a loop use SIMD instructions."""
    x = min(max(x, np.float32(-EXP_RANGE)), np.float32(EXP_RANGE))
    exponent = np.rint(x * np.float32(1 / math.log(2)))
    rest = x - exponent * np.float32(LN2_HIGH) - exponent * np.float32(math.log(2) - LN2_HIGH)
    series = np.float32(0)
    for coefficient in EXP_SERIES:
        series = series * rest + coefficient
    return series * np.int32(np.int32(exponent) + 127 << 23).view(np.float32)


@compiled
def softmax_terms(scores: np.ndarray) -> float:
    """In place, the softmax before its division. Returns the divisor."""
    best = _largest(scores)
    for k in range(len(scores)):
        scores[k] = exp(scores[k] - best)
    return _sum(scores)


@compiled_in_any_order
def _sum(values: np.ndarray) -> float:
    total = 0.0
    for k in range(len(values)):
        total += values[k]
    return total


@compiled
def _largest(values: np.ndarray) -> np.float32:
    """By way of integers, whose maximum vectorises."""
    bits, largest = values.view(np.int32), np.int32(-(2**31))
    for k in range(len(bits)):
        largest = max(largest, _in_order(bits[k]))
    return np.int32(_in_order(largest)).view(np.float32)


@compiled
def _in_order(bits: np.int32) -> np.int32:
    """Makes the bits of floats order as the floats do, or undoes that."""
    return np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF))


@compiled
def _top_tokens(scores: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    tokens, confidence = np.empty((count, len(scores)), np.int64), np.empty((count, len(scores)), np.float32)
    for row in range(len(scores)):
        left, terms = scores[row].copy(), scores[row].copy()
        divisor = softmax_terms(terms)
        for rank in range(count):
            best, token = _largest(left), 0
            while left[token] < best:
                token += 1
            tokens[rank, row], confidence[rank, row], left[token] = token, terms[token] / divisor, -np.inf
    return tokens, confidence
