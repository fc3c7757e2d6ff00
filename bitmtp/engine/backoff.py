"""When drafts keep failing, wide passes only cost time. A request then decodes plainly for a while."""

from bitmtp.engine.modes import DraftSource

NARROW_PRICES = {"masks": 0.25, "drafter": 0.4, "copies": 0.12}  # in tokens, roughly, of up to 16 rows on a GPU
MOST_CREDIT, FIRST_CREDIT, CREDIT_AFTER_REST = 8.0, 4.0, 0.5
SHORTEST_REST, LONGEST_REST = 16, 64  # passes
CPU_OVERHEAD = 8  # the rows that cost a CPU as much as the rest of a pass


class Backoff:
    """Counts tokens, not seconds, so that a request takes the same passes every time."""

    def __init__(self, rows: int, sequences: int, on_gpu: bool, source: DraftSource = "masks") -> None:
        """`rows` are those of a wide pass, over all its sequences. Its price is what it costs over a plain one."""
        if on_gpu:
            self._price = NARROW_PRICES[source] if rows <= 16 else 0.5
        else:
            self._price = (rows - sequences) / (CPU_OVERHEAD + sequences)
        self._credit, self._rest, self._next_rest = FIRST_CREDIT, 0, SHORTEST_REST

    @property
    def resting(self) -> bool:
        return self._rest > 0

    def record(self, wide: bool, accepted: int) -> None:
        """Note one pass, and how many drafts it accepted. In a batch, it may not be the kind that was asked for."""
        if not accepted and (self.resting or not wide):
            self._rest = max(self._rest - 1, 0)
            return
        self._rest, self._credit = 0, min(self._credit + accepted - self._price, MOST_CREDIT)
        if self._credit == MOST_CREDIT:
            self._next_rest = SHORTEST_REST
        elif self._credit < 0:
            self._credit, self._rest = CREDIT_AFTER_REST, self._next_rest
            self._next_rest = min(2 * self._next_rest, LONGEST_REST)
