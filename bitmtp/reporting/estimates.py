"""Figures with 95% intervals. Each carries random draws, so that means and ratios get intervals too."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from statistics import fmean

import numpy as np
from scipy.special import betaincinv

DRAWS = 2000
SPREAD_NOTE = "Runs that differ only in their seed share a row, as their mean ± their standard deviation."


@dataclass(frozen=True)
class Estimate:
    value: float
    draws: np.ndarray | None = None  # None where there is no interval to give
    spread: float | None = None  # the sample standard deviation over seeds, where several are pooled

    @cached_property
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
        return Estimate(percent)
    # Evenly spaced quantiles make the interval exact. The seed only shuffles them, so that tasks vary independently.
    return Estimate(percent, 100 * np.random.default_rng(seed).permutation(_quantiles(percent / 100 * items, items)))


@lru_cache(1024)
def _quantiles(hits: float, items: int) -> np.ndarray:
    return betaincinv(hits + 0.5, items - hits + 0.5, np.linspace(0, 1, DRAWS))


def rate(amounts: Sequence[float], seconds: Sequence[float], seed: int) -> Estimate:
    """A bootstrap over items. One seed draws the same items, which pairs the two sides of a speed-up."""
    drawn_amounts, drawn_seconds = np.array([amounts, seconds]) @ _resamples(len(amounts), seed).T
    return Estimate(sum(amounts) / sum(seconds), drawn_amounts / drawn_seconds if len(amounts) > 1 else None)


@lru_cache(16)
def _resamples(items: int, seed: int) -> np.ndarray:
    """[DRAWS, items]: how often each bootstrap sample holds each item. All rows of a column share it."""
    rng = np.random.default_rng(seed)
    return np.array([np.bincount(rng.integers(items, size=items), minlength=items) for _ in range(DRAWS)], np.uint8)


def mean(estimates: Sequence[Estimate | None]) -> Estimate | None:
    """Unweighted, as in the paper. None unless every part is there."""
    parts = [estimate for estimate in estimates if estimate]
    if not parts or len(parts) < len(estimates):
        return None
    draws = [part.draws for part in parts if part.draws is not None]
    return Estimate(fmean(part.value for part in parts), np.mean(draws, 0) if len(draws) == len(parts) else None)


def pooled(estimates: Sequence[Estimate | None]) -> Estimate | None:
    """The mean over the seeds that have the figure, with their spread."""
    parts = [estimate for estimate in estimates if estimate]
    if len(parts) > 1 and (average := mean(parts)):
        return replace(average, spread=float(np.std([part.value for part in parts], ddof=1)))
    return next(iter(parts), None)


def written(estimate: Estimate | None, style: str, unit: str = "", interval: bool = False) -> str:
    """As in `2.50x ± 0.04 (2.41 to 2.62)`."""
    if estimate is None:
        return "-"
    text = f"{estimate.value:{style}}{unit}"
    if estimate.spread is not None:
        text += f" ± {estimate.spread:{style}}"
    if interval and estimate.interval:
        text += f" ({estimate.interval[0]:{style}} to {estimate.interval[1]:{style}})"
    return text
