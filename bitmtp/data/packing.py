"""Examples' rows, shared out among micro-batches and packed into sequences."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bitmtp.data.rows import IGNORED

TILE = 128  # rows and keys that block-sparse attention visits or skips together
ROW_MULTIPLE = 16  # sequence lengths that suit dense attention


class Sequences(NamedTuple):
    """The network's input. Each field is [sequences, rows]."""

    tokens: Tensor
    positions: Tensor
    parents: Tensor
    starts: Tensor  # where the row's example begins; parents count from there


class Targets(NamedTuple):
    """Supervised rows. Each field is [groups, width]: a real token's row alone, or the rows of a mask block."""

    rows: Tensor  # into the flattened sequences
    tokens: Tensor  # what each should predict
    weights: Tensor  # how often its loss counts; 0 past the end of a reply
    twins: Tensor  # the real token's row at the same position: in `text` for a real token, else among its own


class MicroBatch(NamedTuple):
    sequences: Sequences
    text: Sequences  # the same examples without their blocks
    next_tokens: Targets
    drafts: Targets


@dataclass(frozen=True)
class Packing:
    most_rows: int  # in a micro-batch, unless one example has more
    sparse: bool  # whether attention skips what a row cannot see
    block_size: int

    def share_out(self, examples: Sequence[np.ndarray], ranks: int) -> list[list[np.ndarray]]:
        """Groups of nearly equal size, as few as fit, and equally many for each rank. Some may be empty."""
        examples = sorted(examples, key=lambda rows: -rows.shape[1])
        needed = sum(min(rows.shape[1], self.most_rows) for rows in examples) / self.most_rows
        count = int(np.ceil(needed / ranks)) * ranks
        while True:
            groups: list[list[np.ndarray]] = [[] for _ in range(count)]
            loads = [(0, index) for index in range(count)]
            for rows in examples:
                load, index = loads[0]
                groups[index].append(rows)
                heapq.heapreplace(loads, (load + rows.shape[1], index))
            if all(load <= self.most_rows or len(groups[index]) == 1 for load, index in loads):
                return groups
            count += ranks

    def pack(self, examples: Sequence[np.ndarray]) -> MicroBatch:
        """`examples` are as `example_rows` gives them."""
        sequences, slots = self._lay_out(examples)
        text, text_slots = self._lay_out([rows[:, rows[3] == rows[4]] for rows in examples])
        _, tokens, weights, positions, parents = np.hstack(examples)
        depths = positions - parents

        def targets(index: np.ndarray, counted: np.ndarray, twins: np.ndarray) -> Targets:
            return Targets(*map(torch.from_numpy, (slots[index], tokens[index], weights[index] * counted, twins)))

        real = np.flatnonzero(depths == 0)[:, None]
        supervised = tokens[real[:, 0]] != IGNORED
        next_tokens = targets(real[supervised], np.ones(1, dtype=bool), text_slots[supervised, None])

        firsts, ahead = np.flatnonzero(depths == 1)[:, None], np.arange(self.block_size - 1)
        present = np.pad(depths, (0, self.block_size))[firsts + ahead] == ahead + 1
        masks = firsts + ahead * present
        row_starts = slots - slots % sequences.tokens.shape[1] + sequences.starts.flatten().numpy()[slots]
        return MicroBatch(sequences, text, next_tokens, targets(masks, present, (row_starts + positions)[masks]))

    def _lay_out(self, examples: Sequence[np.ndarray]) -> tuple[Sequences, np.ndarray]:
        """Also gives each row's place in the flattened sequences.

        Dense attention pays for a whole sequence, so its sequences are only as long as the longest example.
        """
        sizes = [rows.shape[1] for rows in examples]
        # The compiler would treat a single tile as a case of its own.
        needed, multiple = (max(sum(sizes), 2 * TILE), TILE) if self.sparse else (max(sizes), ROW_MULTIPLE)
        length = -(-needed // multiple) * multiple
        packed = np.zeros((len(Sequences._fields), 1 if self.sparse else len(examples), length), dtype=np.int32)
        packed[-1] = np.arange(length)  # a padding row is an example to itself
        filled, slots = np.zeros(packed.shape[1], dtype=np.int64), []
        for rows, size in zip(examples, sizes, strict=True):
            sequence = np.argmax(filled + size <= length)
            place = slice(filled[sequence], filled[sequence] + size)
            packed[:-1, sequence, place], packed[-1, sequence, place] = rows[[0, 3, 4]], place.start
            filled[sequence] = place.stop
            slots.append(sequence * length + np.arange(place.start, place.stop))
        return Sequences(*(torch.tensor(field[filled > 0]) for field in packed)), np.concatenate(slots)
