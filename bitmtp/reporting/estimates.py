"""Figures with 95% intervals. Each carries random draws, so that means and ratios get intervals too."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from scipy.special import betaincinv

DRAWS = 2000


@dataclass(frozen=True)
class Estimate:
    value: float
    draws: np.ndarray | None  # None where there is no interval to give

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.draws is None:
            return None
        low, high = np.quantile(self.draws, [0.025, 0.975])
        return min(float(low), self.value), max(float(high), self.value)

    def __truediv__(self, other: "Estimate") -> "Estimate":
        draws = None if self.draws is None or other.draws is None else self.draws / other.draws
        return Estimate(self.value / other.value, draws)


def share(percent: float, items: int, seed: int) -> Estimate:
    """Jeffreys' interval, which unlike a bootstrap is not empty when every item fails."""
    if not 0 <= percent <= 100:
        return Estimate(percent, None)
    hits = percent / 100 * items
    # Evenly spaced quantiles make the interval exact. The seed only shuffles them, so that tasks vary independently.
    quantiles = betaincinv(hits + 0.5, items - hits + 0.5, np.linspace(0, 1, DRAWS))
    return Estimate(percent, 100 * np.random.default_rng(seed).permutation(quantiles))


def rate(amounts: Sequence[float], seconds: Sequence[float], seed: int) -> Estimate:
    """A bootstrap over items. One seed draws the same items, which pairs the two sides of a speed-up."""
    pairs, rng = np.array([amounts, seconds]), np.random.default_rng(seed)
    totals = np.array([pairs[:, rng.integers(len(amounts), size=len(amounts))].sum(1) for _ in range(DRAWS)])
    return Estimate(sum(amounts) / sum(seconds), totals[:, 0] / totals[:, 1] if len(amounts) > 1 else None)


def mean(estimates: Sequence[Estimate | None]) -> Estimate | None:
    """Unweighted, as in the paper. None unless every part is there."""
    parts = [estimate for estimate in estimates if estimate]
    if not parts or len(parts) < len(estimates):
        return None
    draws = [part.draws for part in parts if part.draws is not None]
    return Estimate(fmean(part.value for part in parts), np.mean(draws, 0) if len(draws) == len(parts) else None)
