"""What a pass's extra rows cost, and so how many it should have."""

from typing import NamedTuple

from bitmtp.engine.modes import DraftSource

# The rows that cost as much as the rest of a pass, at a billion parameters. A smaller model has more of them.
GPU_OVERHEAD, TERNARY_CPU_OVERHEAD = 140, 3.5
MAX_TERNARY_CPU_OVERHEAD = 8  # in a tiny model, planning costs more than the rows do
FLOAT_CPU_OVERHEAD = 20  # at any size: a pass mostly waits for its weights
CPU_DRAFTER_ROWS = 3  # the model's rows that cost as much as a drafter's block
# The highest price at which a width beats the next narrower one, given how often such drafts are accepted.
WORTH_PAYING = {
    "drafter": {16: 0.55, 8: 1.2, 4: 1.2},
    "masks": {16: 0.4, 8: 0.8, 4: 1.0},
    "copies": {16: 0.1, 8: 0.25, 4: 0.4},
}


class CostModel(NamedTuple):
    """Estimates for one model on one kind of device. They are fitted to timings of whole passes."""

    on_gpu: bool
    parameters: int
    ternary: bool = True

    def default_rows(self, batch: int, source: DraftSource) -> int:
        """For each sequence of a batch; 1 where drafts cannot pay."""
        if batch > 1:
            widths = (16, 8, 4) if self.on_gpu else (4,)
            return next((rows for rows in widths if self.price(batch, rows, source) <= WORTH_PAYING[source][rows]), 1)
        if not self.on_gpu:
            return 4 if source == "copies" else 12 if self.parameters < 1e7 else 8
        if source == "copies":
            return 16 if self.parameters < 1e9 else 8
        return 32 if source == "masks" and self.parameters > 6e9 else 16

    def price(self, batch: int, rows: int, source: DraftSource) -> float:
        """What `rows` for each sequence add to the time of a plain pass, as a share of it."""
        drafting = CPU_DRAFTER_ROWS if source == "drafter" and not self.on_gpu else 0
        return batch * (rows - 1 + drafting) / (self._overhead + batch)

    @property
    def _overhead(self) -> float:
        smallness = (self.parameters / 1e9) ** -0.2
        if self.on_gpu:
            return GPU_OVERHEAD * smallness
        return min(TERNARY_CPU_OVERHEAD * smallness, MAX_TERNARY_CPU_OVERHEAD) if self.ternary else FLOAT_CPU_OVERHEAD
