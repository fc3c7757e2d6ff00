"""Dividing examples among micro-batches, and packing them into sequences."""

import heapq
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from bitmtp.data.rows import IGNORED, ExampleRows

TILE = 128  # the block size of block-sparse attention
ROW_MULTIPLE = 16  # dense attention is fastest at lengths that are multiples of this


class HasSize(Protocol):
    @property
    def size(self) -> int: ...


Example = TypeVar("Example", bound=HasSize)


class Sequences(NamedTuple):
    """The network's input. Each field is [sequences, rows]."""

    tokens: Tensor
    positions: Tensor
    parents: Tensor  # the last text position that a row attends to: a mask's anchor, or a text token's own position
    starts: Tensor  # where the row's example begins in its sequence; parents count from there


class Targets(NamedTuple):
    """The rows that get a loss. Each field is [groups, width], where a group is one text token or one mask block."""

    rows: Tensor  # indices into the flattened sequences
    tokens: Tensor  # the token that each row should predict
    weights: Tensor  # the weight of each row's loss; 0 past the end of a reply
    twins: Tensor  # the teacher's row at the same position: in `text` for text tokens, in `sequences` for masks


class MicroBatch(NamedTuple):
    sequences: Sequences
    text: Sequences  # the same examples without their mask blocks
    next_tokens: Targets
    drafts: Targets


@dataclass(frozen=True)
class Packing:
    max_rows: int  # per micro-batch; a longer example gets a micro-batch to itself
    sparse: bool  # whether attention is block-sparse
    block_size: int

    def share_out(self, examples: list[Example], ranks: int) -> list[list[Example]]:
        """Divides examples into the fewest balanced micro-batches, equally many per rank. Some may be empty."""
        examples = sorted(examples, key=lambda rows: -rows.size)
        needed = sum(min(rows.size, self.max_rows) for rows in examples) / self.max_rows
        count = int(np.ceil(needed / ranks)) * ranks
        while True:
            groups: list[list[Example]] = [[] for _ in range(count)]
            loads = [(0, index) for index in range(count)]
            for rows in examples:
                load, index = loads[0]
                groups[index].append(rows)
                heapq.heapreplace(loads, (load + rows.size, index))
            if all(load <= self.max_rows or len(groups[index]) == 1 for load, index in loads):
                return groups
            count += ranks

    def pack(self, examples: list[ExampleRows]) -> MicroBatch:
        sequences, slots = self.lay_out(examples)
        text, text_slots = self.lay_out([rows.without_blocks() for rows in examples])
        rows = ExampleRows.join(examples)
        depths = rows.positions - rows.parents

        def targets(index: np.ndarray, counted: np.ndarray | bool, twins: np.ndarray) -> Targets:
            fields = slots[index], rows.targets[index], rows.weights[index] * counted, twins
            return Targets(*map(torch.from_numpy, fields))

        def next_tokens() -> Targets:
            real = np.flatnonzero(depths == 0)
            supervised = rows.targets[real] != IGNORED
            return targets(real[supervised, None], True, text_slots[supervised, None])

        def drafts() -> Targets:
            """A block that ends early with its reply is padded with its first row, at weight 0."""
            firsts, ahead = np.flatnonzero(depths == 1)[:, None], np.arange(self.block_size - 1)
            present = np.pad(depths, (0, self.block_size))[firsts + ahead] == ahead + 1
            masks = firsts + ahead * present
            example_starts = slots - slots % sequences.tokens.shape[1] + sequences.starts.flatten().numpy()[slots]
            return targets(masks, present, twins=(example_starts + rows.positions)[masks])

        return MicroBatch(sequences, text, next_tokens(), drafts())

    def lay_out(self, examples: list[ExampleRows]) -> tuple[Sequences, np.ndarray]:
        """Packs examples into sequences, and also returns each row's index in the flattened sequences.

        Dense attention is quadratic in the sequence length, so its sequences are only as long as the longest example.
        """
        sizes = [rows.size for rows in examples]
        # Use at least two tiles, since torch.compile would compile a separate graph for one.
        needed, multiple = (max(sum(sizes), 2 * TILE), TILE) if self.sparse else (max(sizes), ROW_MULTIPLE)
        length = -(-needed // multiple) * multiple
        packed = np.zeros((len(Sequences._fields), 1 if self.sparse else len(examples), length), dtype=np.int32)
        packed[-1] = np.arange(length)  # each padding row attends only to itself
        filled, slots = np.zeros(packed.shape[1], dtype=np.int64), []
        for rows, size in zip(examples, sizes, strict=True):
            sequence = np.argmax(filled + size <= length)
            place = slice(filled[sequence], filled[sequence] + size)
            packed[:-1, sequence, place] = rows.tokens, rows.positions, rows.parents
            packed[-1, sequence, place] = place.start
            filled[sequence] = place.stop
            slots.append(sequence * length + np.arange(place.start, place.stop))
        return Sequences(*(torch.tensor(field[filled > 0]) for field in packed)), np.concatenate(slots)
