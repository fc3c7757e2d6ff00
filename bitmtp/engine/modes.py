"""Decoding modes. Each is a few numbers that steer the one step in `step.py`."""

import math

from pydantic import Field, NonNegativeInt, PositiveInt

from bitmtp.schema import Schema


class Mode(Schema):
    name: str
    drafts: bool = True  # whether passes carry mask blocks at all
    # Drafts more probable than this, in a run from the first, may be committed unverified.
    threshold: float | None = Field(default=None, ge=0, le=1)
    # How long that run must be, next token included. By default 3/4 of a block, as in the paper.
    min_run: PositiveInt | None = None
    # Mask blocks that a verifying pass hangs on the rows where acceptance most probably stops.
    lookahead: NonNegativeInt = 0

    @property
    def lossless(self) -> bool:
        return self.threshold is None

    def shortest_trusted_run(self, block_size: int) -> int:
        return self.min_run or math.ceil(block_size * 3 / 4)


MODES = {
    mode.name: mode
    for mode in (
        Mode(name="ar", drafts=False),
        Mode(name="conf", threshold=0.9, min_run=1),
        Mode(name="spec"),
        Mode(name="hybrid", threshold=0.9),
        Mode(name="fused", lookahead=1),
    )
}
