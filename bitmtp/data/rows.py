"""Training rows: an example's tokens, then its mask blocks, and several examples packed in a sequence."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bitmtp.models.model import Drafting

IGNORED = -100
ROW_MULTIPLE = 16  # sequence lengths that suit attention kernels


class TrainingRows(NamedTuple):
    """Each field is [sequences, rows]. Slots, positions and parents mean what they do in the engine."""

    tokens: Tensor
    targets: Tensor  # already shifted: the token that this row should predict, or IGNORED
    weights: Tensor  # how often the row's loss counts
    positions: Tensor
    parents: Tensor
    starts: Tensor  # where the row's example begins; slots and parents count from there

    @property
    def depths(self) -> Tensor:
        """0 for a real token, and from 1 on within a mask block."""
        return self.positions - self.parents


def example_rows(ids: np.ndarray, in_reply: np.ndarray, drafting: Drafting | None, anchors: np.ndarray) -> np.ndarray:
    """[5, rows]: the fields of `TrainingRows` but the last, with a block hung on each anchor."""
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


def pack(examples: Sequence[np.ndarray], most_rows: int) -> list[TrainingRows]:
    """Micro-batches of at most `most_rows` rows, or one sequence, that together hold the examples.

    Sequences are only as long as the longest example, since dense attention pays for all of one.
    """
    examples = sorted(examples, key=lambda rows: -rows.shape[1])
    length = -(-examples[0].shape[1] // ROW_MULTIPLE) * ROW_MULTIPLE
    packed = np.zeros((len(TrainingRows._fields), len(examples), length), dtype=np.int64)
    packed[1], packed[-1] = IGNORED, np.arange(length)  # a padding row is an example to itself
    filled = np.zeros(len(examples), dtype=np.int64)
    for rows in examples:
        sequence = np.argmax(filled + rows.shape[1] <= length)
        place = slice(filled[sequence], filled[sequence] + rows.shape[1])
        packed[:-1, sequence, place], packed[-1, sequence, place] = rows, place.start
        filled[sequence] = place.stop
    sequences = torch.from_numpy(packed[:, filled > 0])
    return [TrainingRows(*part) for part in sequences.split(max(1, most_rows // length), dim=1)]
