"""Decoding modes. Each is a few numbers that steer the step in `step.py` and `tree.py`."""

import math
from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from bitmtp.errors import BitMTPError
from bitmtp.schema import Schema

DraftSource = Literal["masks", "drafter", "copies"]
MAX_ROWS = 256  # of one sequence in a pass
MAX_TREE_ROWS = 32  # a row's ancestors are the bits of one integer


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
    rows: int | None = Field(default=None, ge=2, le=MAX_ROWS)  # of a pass; by default `CostModel.default_rows`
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
