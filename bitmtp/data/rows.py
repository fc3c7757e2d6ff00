"""An example's training rows: its tokens, then its mask blocks."""

import numpy as np

from bitmtp.models.model import Drafting

IGNORED = -100


def example_rows(ids: np.ndarray, in_reply: np.ndarray, drafting: Drafting | None, anchors: np.ndarray) -> np.ndarray:
    """[5, rows], with a block hung on each anchor. For each row:

    its token; the token that it should predict, or IGNORED; how often its loss counts; its position; and its parent.
    The last two mean what they do in the engine.
    """
    positions = np.arange(len(ids) - 1)  # the last token is only a target
    supervised = in_reply[1:]
    weights = supervised.astype(np.int64)
    # The paper repeats an anchor as its block's first row. That row would equal this one, so it counts twice.
    weights[anchors] += 1
    clean = np.stack([ids[:-1], np.where(supervised, ids[1:], IGNORED), weights, positions, positions])
    if drafting is None:
        return clean

    parents = anchors.repeat(drafting.block_size - 1)
    ahead = parents + np.tile(np.arange(1, drafting.block_size), len(anchors))
    reply = np.append(np.cumsum(~supervised), np.full(drafting.block_size, -1))  # constant within a reply
    in_same_reply = reply[ahead] == reply[parents]
    ahead, parents = ahead[in_same_reply], parents[in_same_reply]
    masks = np.full_like(ahead, drafting.mask_token_id)
    return np.hstack([clean, np.stack([masks, ids[ahead + 1], np.ones_like(ahead), ahead, parents])])


def draw_anchors(in_reply: np.ndarray, spacing: float, rng: np.random.Generator) -> np.ndarray:
    """Rows that predict a reply token: one at random from every `spacing` of them."""
    candidates = np.flatnonzero(in_reply[1:])
    strata = np.arange(np.ceil(len(candidates) / spacing))
    picks = ((strata + rng.random(len(strata))) * spacing).astype(np.int64)
    return candidates[np.unique(picks[picks < len(candidates)])]
