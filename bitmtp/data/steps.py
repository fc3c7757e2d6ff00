"""Building the micro-batches of each optimiser step."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset

from bitmtp.data.packing import Packing
from bitmtp.data.rows import ExampleRows, draw_anchors, example_rows
from bitmtp.models.model import Drafting

DUMMY = ExampleRows(*np.zeros((5, 1), dtype=np.int64))  # has weight 0, so that every rank runs a micro-batch


class StepData(NamedTuple):
    micro_batches: list[Any]  # those of this rank only
    rows: int  # over all ranks, without padding
    targets: int  # over all ranks; the summed loss is divided by this


@dataclass(frozen=True)
class Steps:
    """A step's examples depend only on the seed and its number, so a run can resume at any step, on any ranks."""

    examples: Dataset
    drafting: Drafting | None
    coverage: float
    batch_size: int
    packing: Packing
    seed: int
    rank: int = 0
    ranks: int = 1
    in_order: bool = False  # for validation: no shuffling, and each example once

    def __len__(self) -> int:
        """The number of steps in one epoch."""
        return -(-len(self.examples) // self.batch_size)

    def __getitem__(self, step: int) -> StepData:
        count = len(self.examples)
        draws = range(step * self.batch_size, (step + 1) * self.batch_size)
        if self.in_order:
            indices = [draw for draw in draws if draw < count]
        else:
            indices = [int(_shuffled(count, self.seed, draw // count)[draw % count]) for draw in draws]
        return self.lay_out(self.examples[indices], np.random.default_rng([self.seed, step, 1]))

    def lay_out(self, batch: dict[str, Any], rng: np.random.Generator) -> StepData:
        examples = []
        for ids, in_reply in zip(batch["ids"], batch["in_reply"], strict=True):
            anchors = np.empty(0, dtype=np.int64)
            if self.drafting:
                anchors = draw_anchors(in_reply, self.drafting.block_size / self.coverage, rng)
            examples.append(example_rows(ids, in_reply, self.drafting, anchors))
        groups = self.packing.share_out(examples, self.ranks)[self.rank :: self.ranks]
        weights = np.concatenate([rows.weights for rows in examples])
        return StepData([self.packing.pack(group or [DUMMY]) for group in groups], len(weights), int(weights.sum()))


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
