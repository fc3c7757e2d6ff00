"""Micro-batches for training a drafter: text for the frozen model to read, and the positions at which to draft."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bitmtp.data.packing import ROW_MULTIPLE, Sequences
from bitmtp.data.rows import IGNORED, ExampleRows, example_rows
from bitmtp.data.steps import StepData, Steps


class Blocks(NamedTuple):
    """A block's anchor is the position of its newest token. Its row j predicts the token j + 1 positions later."""

    text: Sequences  # the packed examples
    replies: Tensor  # the rows of `text` that predict a reply's token
    rows: Tensor  # [examples, length]: the row of `text` at each position
    anchors: Tensor  # [examples, blocks]
    twins: Tensor  # [examples, blocks, drafts]: for each draft, the entry of `replies` with the same target
    counted: Tensor  # [examples, blocks, drafts]: false past the end of a reply, and in padding blocks


class BlockExample(NamedTuple):
    rows: ExampleRows
    anchors: np.ndarray
    counted: np.ndarray  # [anchors, drafts]
    size: int  # rows of text and of blocks


@dataclass(frozen=True)
class BlockSteps(Steps):
    """Training draws random anchors. Validation takes consecutive ones, so that it can simulate decoding."""

    drafts: int = 1
    blocks: int = 1

    def lay_out(self, batch: dict[str, Any], rng: np.random.Generator) -> StepData:
        examples = []
        for ids, in_reply in zip(batch["ids"], batch["in_reply"], strict=True):
            positions = np.flatnonzero(in_reply[1:])
            count = min(self.blocks, len(positions))
            run = positions[rng.integers(len(positions) - count + 1) :][:count]
            anchors = run if self.in_order else rng.choice(positions, count, replace=False)
            rows = example_rows(ids, in_reply, None, positions[:0])
            predicts_reply = np.pad(rows.targets != IGNORED, (0, self.drafts))
            counted = predicts_reply[anchors[:, None] + np.arange(self.drafts)].cumprod(1)
            examples.append(BlockExample(rows, anchors, counted, rows.size + self.blocks * self.drafts))
        dummy = [examples[0]._replace(counted=0 * examples[0].counted)]  # so that every rank runs a micro-batch
        groups = self.packing.share_out(examples, self.ranks)[self.rank :: self.ranks]
        targets = sum(example.counted.sum() for example in examples)
        return StepData([self._pack(group or dummy) for group in groups], sum(e.size for e in examples), int(targets))

    def _pack(self, examples: list[BlockExample]) -> Blocks:
        text, slots = self.packing.lay_out([example.rows for example in examples])
        in_reply = np.concatenate([example.rows.targets != IGNORED for example in examples])
        sizes = np.array([example.rows.size for example in examples])
        firsts, length = np.cumsum(sizes) - sizes, -(-sizes.max() // ROW_MULTIPLE) * ROW_MULTIPLE
        anchors = np.zeros((len(examples), self.blocks), dtype=np.int64)
        counted = np.zeros((*anchors.shape, self.drafts), dtype=bool)
        for index, example in enumerate(examples):
            anchors[index, : len(example.anchors)] = example.anchors
            counted[index, : len(example.anchors)] = example.counted
        rows = slots[firsts[:, None] + np.minimum(np.arange(length), sizes[:, None] - 1)]
        text_rows = firsts[:, None, None] + anchors[..., None] + np.arange(self.drafts)
        twins = (np.cumsum(in_reply) - 1)[text_rows * counted]
        return Blocks(text, *map(torch.from_numpy, (slots[in_reply], rows, anchors, twins * counted, counted)))
