"""The network's input rows for one example: its tokens, followed by its mask blocks."""

from typing import NamedTuple

import numpy as np

from bitmtp.models.model import Drafting

IGNORED = -100


class ExampleRows(NamedTuple):
    """Each field has one value per row."""

    tokens: np.ndarray
    targets: np.ndarray  # the token that the row should predict, or IGNORED
    weights: np.ndarray  # the weight of the row's loss
    positions: np.ndarray
    parents: np.ndarray  # the last text position that the row attends to: a mask's anchor, or else its own position

    @classmethod
    def join(cls, parts: "list[ExampleRows]") -> "ExampleRows":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def size(self) -> int:
        return len(self.tokens)

    def without_blocks(self) -> "ExampleRows":
        return ExampleRows(*(field[self.positions == self.parents] for field in self))


def example_rows(ids: np.ndarray, in_reply: np.ndarray, drafting: Drafting | None, anchors: np.ndarray) -> ExampleRows:
    """The example's rows, with a mask block after each anchor position."""
    positions = np.arange(len(ids) - 1)  # the last token is only a target
    ids, supervised = ids.astype(np.int64), in_reply[1:]
    weights = supervised.astype(np.int64)
    # The paper repeats the anchor as its block's first row. That would give the same logits, so count its loss twice.
    weights[anchors] += 1
    clean = ExampleRows(ids[:-1], np.where(supervised, ids[1:], IGNORED), weights, positions, positions)
    if drafting is None:
        return clean

    parents = anchors.repeat(drafting.block_size - 1)
    ahead = parents + np.tile(np.arange(1, drafting.block_size), len(anchors))
    reply = np.append(np.cumsum(~supervised), np.full(drafting.block_size, -1))  # constant within a reply
    in_same_reply = reply[ahead] == reply[parents]
    ahead, parents = ahead[in_same_reply], parents[in_same_reply]
    masks = np.full_like(ahead, drafting.mask_token_id)
    return ExampleRows.join([clean, ExampleRows(masks, ids[ahead + 1], np.ones_like(ahead), ahead, parents)])


def draw_anchors(in_reply: np.ndarray, spacing: float, rng: np.random.Generator) -> np.ndarray:
    """Draws one anchor at random from every `spacing` positions that predict a reply token."""
    candidates = np.flatnonzero(in_reply[1:])
    strata = np.arange(np.ceil(len(candidates) / spacing))
    picks = ((strata + rng.random(len(strata))) * spacing).astype(np.int64)
    return candidates[np.unique(picks[picks < len(candidates)])]
