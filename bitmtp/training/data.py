"""The `LightningDataModule`. It also has the starting model regenerate replies, for `distill` and `drafter`."""

import gc
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from lightning.pytorch import LightningDataModule, Trainer
from torch.utils.data import DataLoader
from tqdm import tqdm

from bitmtp.data.blocks import BlockSteps
from bitmtp.data.cache import SCHEMA, Examples, Notes, cache_key, cached
from bitmtp.data.packing import Packing
from bitmtp.data.steps import Steps
from bitmtp.engine.engine import Engine
from bitmtp.engine.output import loops
from bitmtp.engine.request import Request
from bitmtp.errors import BitMTPError
from bitmtp.training.launch import outlive_signals
from bitmtp.training.plan import ExecutionPlan
from bitmtp.training.prepare import Prepared
from bitmtp.training.settings import TrainSettings

log = logging.getLogger(__name__)
VALIDATION_BATCH, VALIDATION_SEED = 256, 0  # a fixed seed gives every run the same mask blocks
PART = 8192  # examples regenerated per cache entry: a rank's unit of work, and the most that a killed run loses


class ChatDataModule(LightningDataModule):
    """Each batch is this rank's share of one optimiser step. Lightning sees the whole run as one epoch."""

    trainer: Trainer

    def __init__(self, settings: TrainSettings, prepared: Prepared, plan: ExecutionPlan) -> None:
        super().__init__()
        self.settings, self.prepared, self.plan = settings, prepared, plan

    def setup(self, stage: str) -> None:
        start, examples, held_out = self.prepared.start, self.prepared.examples, self.prepared.held_out
        objective = self.settings.objective
        if objective.regenerate:
            held_out = self._regenerated(held_out) if held_out and start.frozen else held_out
            if not (regenerated := self._regenerated(examples)):
                raise BitMTPError("the model's replies all loop, so a drafter would learn nothing from them")
            examples = regenerated
            vars(self).pop("_engine", None)
            gc.collect()  # free the engine's GPU memory
        make_steps: Callable[..., Steps] = Steps
        if objective.drafter:
            make_steps = partial(BlockSteps, drafts=objective.drafter.drafts, blocks=objective.drafter.blocks)
        packing = Packing(self.plan.micro_batch_rows, self.plan.sparse, start.block_size)
        make_steps = partial(make_steps, drafting=start.drafting, coverage=objective.coverage, packing=packing)
        make_steps = partial(make_steps, rank=self.trainer.global_rank, ranks=self.trainer.world_size)
        self.steps = make_steps(examples.table, batch_size=self.prepared.schedule.batch_size, seed=self.settings.seed)
        self.held_out = held_out and make_steps(
            held_out.table, batch_size=VALIDATION_BATCH, seed=VALIDATION_SEED, in_order=True
        )

    def train_dataloader(self) -> DataLoader:
        """On a GPU, a worker process packs the next step's data while this step runs."""
        on_gpu = self.plan.device.type == "cuda"
        return DataLoader(
            self.steps,  # type: ignore[arg-type]
            batch_size=None,
            sampler=range(self.trainer.global_step, self.prepared.schedule.steps),
            num_workers=int(on_gpu),
            pin_memory=on_gpu,
            worker_init_fn=outlive_signals,
            multiprocessing_context="fork" if on_gpu else None,
        )

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.held_out or [], batch_size=None)  # type: ignore[arg-type]

    @cached_property
    def _engine(self) -> Engine:
        start = self.prepared.start
        assert start.original
        return Engine(replace(start.original, drafter=None), start.chat, self.plan.device)

    def _regenerated(self, examples: Examples) -> Examples | None:
        """Regenerates each example's last reply. If the model does not finish one, the data's reply is kept.

        A drafter instead trains only on the new replies, finished or not, and drops those that loop.
        """
        start, device, trainer = self.prepared.start, self.plan.device, self.trainer
        original = start.original
        assert original
        limits, count = (self.settings.objective.regenerate, self.settings.data.max_length), len(examples)
        model = self.prepared.inputs.model_hash, original.quantization, device.type
        key = cache_key(examples.key, model, limits, start.frozen, PART, Path(__file__).read_bytes())

        def make_part(first: int, notes: Notes) -> Iterator[pa.RecordBatch]:
            rows = examples.table.select(range(first, min(first + PART, count))).to_list()
            requests = [_request(row, *limits) for row in rows]
            replies = self._engine.as_completed(requests, "ar")
            label, notes["written"] = f"Regenerating replies from {first + 1:,} of {count:,}", 0
            bar = tqdm(replies, label, len(rows), leave=False, mininterval=1, disable=not trainer.is_global_zero)
            for index, reply in bar:
                row, opening, stopped = rows[index], len(requests[index].prompt), reply.finish_reason == "stop"
                if start.frozen:
                    ids = [] if loops(reply.token_ids) else reply.token_ids + row["ids"][-1:] * stopped
                    row["ids"][opening:], row["in_reply"] = ids, [False] * opening + [True] * len(ids)
                    notes["written"] += bool(ids)
                elif stopped and reply.token_ids:
                    row["ids"][opening:-1] = reply.token_ids
                    row["in_reply"][opening:-1] = [True] * len(reply.token_ids)
                    notes["written"] += 1
            yield pa.RecordBatch.from_pylist([row for row in rows if any(row["in_reply"])], SCHEMA)

        def part(first: int) -> tuple[Examples | None, Notes]:
            return cached(cache_key(key, first), partial(make_part, first))

        firsts = range(0, count, PART)
        # The ranks fill the cache in parallel, and then each reads all of it.
        for first in firsts[trainer.global_rank :: trainer.world_size]:
            part(first)
        parts = [part(first) for first in firsts]
        written = sum(notes["written"] for _, notes in parts)
        others = (
            f"{count - written:,} others loop, and are left out"
            if start.frozen
            else f"the other {count - written:,} examples keep the data's reply"
        )
        log.info(f"The starting model wrote {written:,} replies; {others}")
        kept = [found for found, _ in parts if found]
        return Examples.join(kept) if kept else None


def _request(example: dict[str, list[int]], most_new_tokens: int, max_length: int) -> Request:
    """A request to regenerate the last reply. Plain text has no prompt, so it asks for no tokens and is kept."""
    opening = int(np.flatnonzero(np.logical_not(example["in_reply"])).max(initial=0)) + 1
    return Request(example["ids"][:opening], min(most_new_tokens, max_length - opening) if opening > 1 else 0)
