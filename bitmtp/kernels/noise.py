"""The randomness of sampling: a pure function, so that every mode and batch draws the same."""

from typing import Any


def random_bits(seed: Any, position: Any, token: Any) -> Any:
    """32 bits from SplitMix64, for int64 values of PyTorch or Triton. The masks make shifts unsigned."""
    z = seed + ((position << 32) + token) * -0x61C8864680B583EB
    z = (z ^ ((z >> 30) & 0x3FFFFFFFF)) * -0x40A7B892E31B1A47
    z = (z ^ ((z >> 27) & 0x1FFFFFFFFF)) * -0x6B2FB644ECCEEE15
    return (z >> 32) & 0xFFFFFFFF
