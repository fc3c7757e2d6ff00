"""Decoding modes. Each is a few numbers that steer the step in `step.py` and `tree.py`."""

import math
from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from bitmtp.errors import BitMTPError
from bitmtp.schema import Schema

DraftSource = Literal["masks", "drafter", "copies"]
MAX_ROWS = 256  # of one sequence in a pass
MAX_TREE_ROWS = 32  # a row's ancestors are the bits of one integer
# The rows that cost as much as the rest of a pass, at a billion parameters. A smaller model has more of them.
CPU_OVERHEAD, GPU_OVERHEAD = 3.5, 140
MAX_CPU_OVERHEAD = 8  # in a tiny model, planning and drafting cost more than the rows do
# The highest `rows_price` at which a width beats the next narrower one, given how often such drafts are accepted.
WORTH_PAYING = {
    "drafter": {16: 0.55, 8: 1.2, 4: 1.2},
    "masks": {16: 0.4, 8: 0.8, 4: 1.0},
    "copies": {16: 0.1, 8: 0.25, 4: 0.4},
}


class Mode(Schema):
    name: str
    drafts: bool = True  # whether passes carry drafts at all
    source: DraftSource = "masks"  # the model's own mask rows, its drafter, or copies from the text
    # Drafts more probable than this, in a run from the first, may be committed unverified.
    threshold: float | None = Field(default=None, ge=0, le=1)
    # How long that run must be, next token included. By default 3/4 of a block, as in the paper.
    min_run: PositiveInt | None = None
    # From how many of the rows where acceptance most probably stops a verifying pass may draft. None is any.
    lookahead: NonNegativeInt | None = 0
    # The rest matter only with lookahead.
    rows: int | None = Field(default=None, ge=2, le=MAX_ROWS)  # of a pass; by default `default_rows`
    second_choices: bool = True  # whether spare rows may try a draft's runner-up
    backoff: bool = True  # whether to decode plainly for a while when drafts keep failing

    @model_validator(mode="after")
    def _suits_its_source(self) -> Self:
        if self.source != "masks" and (self.threshold is not None or (self.rows or 0) > MAX_TREE_ROWS):
            raise ValueError(f"decode={self.name} takes at most {MAX_TREE_ROWS} rows, and no threshold")
        return self

    def without_drafts(self) -> "Mode":
        """What a request falls back to while its drafts keep failing."""
        return MODES["ar"].model_copy(update={"source": self.source})

    @property
    def lossless(self) -> bool:
        return self.threshold is None

    @property
    def looks_ahead(self) -> bool:
        return self.drafts and (self.lookahead != 0 or self.source != "masks")

    @property
    def adapts(self) -> bool:
        """Whether each pass chooses its rows by the size of its batch."""
        return self.looks_ahead and self.rows is None

    def shortest_trusted_run(self, block_size: int) -> int:
        return self.min_run or math.ceil(block_size * 3 / 4)

    def width(self, block_size: int) -> int:
        """The rows of a pass, for each sequence."""
        if not self.drafts:
            return 1
        wanted = self.rows if self.looks_ahead and self.rows else block_size
        return wanted if self.lossless else max(wanted, 2 * block_size - 1)  # a whole block may be pending


MODES = {
    mode.name: mode
    for mode in (
        Mode(name="ar", drafts=False),
        Mode(name="conf", threshold=0.9, min_run=1),
        Mode(name="spec"),
        Mode(name="hybrid", threshold=0.9),
        Mode(name="fused", lookahead=None),
        Mode(name="tree", source="drafter"),
        Mode(name="lookup", source="copies"),
    )
}


def named_mode(name: str) -> Mode:
    if name not in MODES:
        raise BitMTPError(f"decode must be one of {', '.join(MODES)}, not {name!r}")
    return MODES[name]


def default_rows(on_gpu: bool, parameters: int, batch: int, source: DraftSource) -> int:
    """For each sequence of a batch; 1 where drafts cannot pay. docs/decoding.md has the measurements behind these."""
    if batch > 1:
        widths = (16, 8, 4) if on_gpu else (4,)
        prices = {rows: rows_price(on_gpu, parameters, batch, rows) for rows in widths}
        return next((rows for rows in widths if prices[rows] <= WORTH_PAYING[source][rows]), 1)
    if not on_gpu:
        return 4 if source == "copies" else 12 if parameters < 1e7 else 8
    if source == "copies":
        return 16 if parameters < 1e9 else 8
    return 32 if source == "masks" and parameters > 6e9 else 16


def rows_price(on_gpu: bool, parameters: int, batch: int, rows: int) -> float:
    """What `rows` for each sequence add to the time of a plain pass, as a share of it."""
    smallness = (parameters / 1e9) ** -0.2
    overhead = GPU_OVERHEAD * smallness if on_gpu else min(CPU_OVERHEAD * smallness, MAX_CPU_OVERHEAD)
    return batch * (rows - 1) / (overhead + batch)
