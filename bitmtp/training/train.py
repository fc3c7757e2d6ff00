"""A training run, from settings to a finished folder."""

import gc
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from lightning.fabric import Fabric

from bitmtp.data.cache import Examples, cache_key
from bitmtp.data.examples import texts, tokenize
from bitmtp.data.packing import Packing
from bitmtp.data.preview import CLOSE, OPEN, marked
from bitmtp.data.records import open_records
from bitmtp.data.steps import Steps
from bitmtp.devices import describe_device, pick_device
from bitmtp.errors import BitMTPError
from bitmtp.models.checkpoint import Checkpoint
from bitmtp.models.source import MODEL_FOLDER, Source
from bitmtp.training.learner import Learner
from bitmtp.training.loggers import open_loggers
from bitmtp.training.loop import fit
from bitmtp.training.plan import make_plan
from bitmtp.training.ranks import launch
from bitmtp.training.regenerate import regenerate
from bitmtp.training.runs import claimed, record_run
from bitmtp.training.schedule import Schedule, make_schedule
from bitmtp.training.settings import TrainSettings
from bitmtp.training.start import Start, from_checkpoint, from_scratch

log = logging.getLogger(__name__)
TOKENIZER_RECORDS = 100_000


class Prepared(NamedTuple):
    start: Start
    parts: list[Examples]  # one for each corpus
    data_version: str
    schedule: Schedule


def train(settings: TrainSettings, source: Source | None, set_up_process: Callable[[], None]) -> None:
    """Train from `source`, or from random weights. An unfinished run with these settings is resumed."""
    settings, device = settings.with_recipe(), pick_device(settings.device)
    if settings.dry_run:
        return _show(settings, prepare(settings, source))
    launch(partial(_train_on_rank, settings, source, set_up_process), settings.trainer, device)


def prepare(settings: TrainSettings, source: Source | None) -> Prepared:
    """All that can be checked before weights are read or the run's folder is touched."""
    checkpoint = Checkpoint(source, settings.model.weights, settings.model.int8_activations) if source else None
    corpora = [open_records(corpus) for corpus in settings.data.corpora()]
    if checkpoint:
        start = from_checkpoint(checkpoint, settings.model, settings.objective)
    else:
        sample = (text for records in corpora for text in texts(records, TOKENIZER_RECORDS // len(corpora)))
        start = from_scratch(settings.model, settings.objective, sample)
    max_length = min(settings.data.max_length, start.architecture.context)
    parts = [tokenize(records, start.chat, max_length) for records in corpora]
    schedule = make_schedule(settings.trainer, start, sum(len(part.table) for part in parts))
    return Prepared(start, parts, cache_key(*(records.version for records in corpora)), schedule)


def _train_on_rank(
    settings: TrainSettings, source: Source | None, set_up_process: Callable[[], None], fabric: Fabric
) -> None:
    set_up_process()
    if not fabric.is_global_zero:
        logging.getLogger("bitmtp").setLevel(logging.ERROR)
    prepared = start, parts, data_version, schedule = prepare(settings, source)
    examples = Examples.join(parts)
    plan = make_plan(settings, start.architecture, fabric.device, fabric.world_size)
    plan = replace(fabric.broadcast(plan), device=fabric.device)  # all ranks must cut a step alike
    facts = {
        "steps": schedule.steps,
        "learning_rate": schedule.peak,
        "examples": len(examples.table),
        "data_version": data_version,
    }
    with ExitStack() as stack:
        out = stack.enter_context(claimed(settings, data_version)) if fabric.is_global_zero else None
        settings, loggers = settings.model_copy(update={"out": fabric.broadcast(out)}), []
        if fabric.is_global_zero:
            record_run(settings, finished=False, **facts)
            loggers = stack.enter_context(open_loggers(settings))
        ranks = f" x {fabric.world_size} ({settings.trainer.strategy})" * (settings.trainer.strategy != "single")
        log.info(f"Training {_summary(settings, prepared)}, on {describe_device(fabric.device)}{ranks}")
        if start.checkpoint and settings.objective.regenerate:
            examples = regenerate(examples, start.checkpoint, settings, fabric)
        gc.collect()  # an engine, or a sweep's last job, may still hold the card's memory
        packing = Packing(plan.rows, plan.sparse, start.block_size)
        steps = Steps(
            examples.table, start.drafting, settings.objective.coverage, schedule.batch_size, packing, settings.seed,
            fabric.global_rank, fabric.world_size,
        )  # fmt: skip
        if plan.compile:
            log.info(f"Compiling, for up to a minute or two. A micro-batch has at most {plan.rows:,} rows")
        try:
            metrics = fit(Learner(start, settings, plan, fabric), steps, schedule, settings, loggers)
        except torch.OutOfMemoryError:
            raise BitMTPError(
                f"the GPU ran out of memory: set trainer.micro_batch_rows below {plan.rows}, "
                "trainer.gradient_checkpointing=true or a lower data.max_length, or use trainer=fsdp on more GPUs"
            ) from None
        if fabric.is_global_zero:
            record_run(settings, finished=True, **facts, metrics=metrics)
    log.info(f"Saved {settings.out / MODEL_FOLDER}")


def _summary(settings: TrainSettings, prepared: Prepared) -> str:
    start, parts, _, schedule = prepared
    data = f"{len(parts)} corpora" if len(parts) > 1 else settings.data.corpora()[0]
    return (
        f"{start.architecture.parameters / 1e6:,.1f}M parameters from {start.kind} weights: {schedule.steps:,} steps "
        f"of {schedule.batch_size} examples out of {sum(len(part.table) for part in parts):,} from {data}, "
        f"at a learning rate of {schedule.peak:.2g}"
    )


def _show(settings: TrainSettings, prepared: Prepared) -> None:
    log.info(f"A dry run. It would train {_summary(settings, prepared)}. Supervised tokens are in {OPEN} {CLOSE}.")
    for corpus, part in zip(settings.data.corpora(), prepared.parts, strict=True):
        log.info(f"\nThe first of {len(part.table):,} examples from {corpus}:\n{marked(part, 0, prepared.start.chat)}")
