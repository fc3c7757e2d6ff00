"""When drafts keep failing, wide passes only cost time. A batch then decodes plainly for a while."""

from typing import NamedTuple

from bitmtp.engine.costs import CostModel
from bitmtp.engine.modes import DraftSource


class Terms(NamedTuple):
    """In tokens. Accepted drafts earn credit, each wide pass spends some, and a cooldown starts when it runs out."""

    price: float  # roughly, of one sequence's pass of up to 16 rows on a GPU
    first_credit: float
    credit_after_cooldown: float


# Copies are right in bursts. A good drafter seldom misses twice running, so its cooldown starts after fewer misses.
TERMS = {"masks": Terms(0.25, 4.0, 0.5), "copies": Terms(0.12, 4.0, 0.5), "drafter": Terms(0.4, 1.0, 0.0)}
MAX_CREDIT = 8.0
MIN_COOLDOWN, MAX_COOLDOWN = 16, 64  # passes


class Backoff:
    """Counts tokens, not seconds, so that a request on its own takes the same passes every time."""

    def __init__(self, source: DraftSource, costs: CostModel) -> None:
        self._source, self._terms, self._costs = source, TERMS[source], costs
        self._credit, self._cooldown, self._next_cooldown = self._terms.first_credit, 0, MIN_COOLDOWN
        self._was_wide = False

    @property
    def cooling_down(self) -> bool:
        return self._cooldown > 0

    def record(self, sequences: int, rows: int, offered: int, accepted: int) -> None:
        """Note a pass of `rows` for each sequence, and how many drafts all of them offered and accepted."""
        price = self.price(sequences, rows)
        gain = accepted - sequences * price  # a batch's pass is as much evidence as a pass of each sequence alone
        # Masks need one pass to draft. The next shows their worth, even if it finds them too unlikely to offer.
        tested, self._was_wide = offered or self._was_wide, rows > 1
        if rows == 1 or (self.cooling_down and gain <= 0):
            self._cooldown = max(self._cooldown - 1, 0)
            return
        self._cooldown, self._credit = 0, min(self._credit + gain, MAX_CREDIT * sequences)
        if self._credit >= MAX_CREDIT:
            self._next_cooldown = MIN_COOLDOWN
        elif self._credit < 0 and tested:
            stretch = price / self._terms.price if sequences > 1 else 1  # a dearer try comes more seldom
            self._credit, self._cooldown = self._terms.credit_after_cooldown, round(stretch * self._next_cooldown)
            self._next_cooldown = min(2 * self._next_cooldown, MAX_COOLDOWN)

    def price(self, sequences: int, rows: int) -> float:
        """What a wide pass costs over a plain one, as a share of that."""
        of_rows = self._costs.price(sequences, rows, self._source)
        if not self._costs.on_gpu:
            return of_rows
        if sequences == 1:
            return self._terms.price if rows <= 16 else 0.5
        return self._terms.price + of_rows
