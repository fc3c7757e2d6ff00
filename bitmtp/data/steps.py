"""The data of each optimiser step."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from datasets import Dataset

from bitmtp.data.rows import TrainingRows, draw_anchors, example_rows, pack
from bitmtp.models.model import Drafting


class StepData(NamedTuple):
    micro_batches: list[TrainingRows]
    rows: int  # without padding


@dataclass(frozen=True)
class Steps:
    """A step's data depends on the seed and the step's number alone, so a run can resume anywhere."""

    examples: Dataset
    drafting: Drafting | None
    coverage: float
    batch_size: int
    micro_batch_rows: int
    seed: int

    def __getitem__(self, step: int) -> StepData:
        count = len(self.examples)
        draws = range(step * self.batch_size, (step + 1) * self.batch_size)
        batch = self.examples[[int(_shuffled(count, self.seed, draw // count)[draw % count]) for draw in draws]]
        rng = np.random.default_rng([self.seed, step, 1])
        examples = []
        for ids, in_reply in zip(batch["ids"], batch["in_reply"], strict=True):
            anchors = np.empty(0, dtype=np.int64)
            if self.drafting:
                anchors = draw_anchors(in_reply, self.drafting.block_size / self.coverage, rng)
            examples.append(example_rows(ids, in_reply, self.drafting, anchors))
        return StepData(pack(examples, self.micro_batch_rows), sum(rows.shape[1] for rows in examples))


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
