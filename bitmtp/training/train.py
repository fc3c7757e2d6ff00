"""A training run, from settings to a finished folder."""

import gc
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from lightning.fabric import Fabric
from lightning.pytorch.loggers import Logger

from bitmtp.data.packing import Packing
from bitmtp.data.steps import Steps
from bitmtp.devices import describe_device, pick_device
from bitmtp.errors import BitMTPError
from bitmtp.models.source import MODEL_FOLDER, Source
from bitmtp.training.learner import Learner
from bitmtp.training.loggers import open_loggers
from bitmtp.training.loop import fit
from bitmtp.training.plan import make_plan
from bitmtp.training.prepare import Prepared, prepare
from bitmtp.training.ranks import launch
from bitmtp.training.regenerate import regenerate
from bitmtp.training.runs import claimed, record_run
from bitmtp.training.settings import TrainSettings

log = logging.getLogger(__name__)


def train(settings: TrainSettings, source: Source | None, set_up_logging: Callable[[], None]) -> None:
    """Train from `source`, or from random weights. An unfinished run with these settings is resumed."""
    settings, device = settings.with_recipe(), pick_device(settings.device)
    if settings.dry_run:
        return prepare(settings, source).show()
    launch(partial(_run_on_rank, settings, source, set_up_logging), settings.trainer, device)


def _run_on_rank(
    settings: TrainSettings, source: Source | None, set_up_logging: Callable[[], None], fabric: Fabric
) -> None:
    """The first rank alone speaks and writes."""
    set_up_logging()
    first = fabric.is_global_zero
    if not first:
        logging.getLogger("bitmtp").setLevel(logging.ERROR)
    prepared = prepare(settings, source)
    facts = {
        "steps": prepared.schedule.steps,
        "learning_rate": prepared.schedule.peak,
        "examples": len(prepared.examples.table),
        "data_version": prepared.data_version,
    }
    with ExitStack() as stack:
        out = stack.enter_context(claimed(settings, prepared.data_version)) if first else None
        settings = settings.model_copy(update={"out": fabric.broadcast(out)})
        ranks = "" if settings.trainer.strategy == "single" else f" x {fabric.world_size} ({settings.trainer.strategy})"
        log.info(f"Training {prepared.summary()}, on {describe_device(fabric.device)}{ranks}")
        if first:
            record_run(settings, finished=False, **facts)
        metrics = _learn(settings, prepared, fabric, stack.enter_context(open_loggers(settings)) if first else [])
        if first:
            record_run(settings, finished=True, **facts, metrics=metrics)
    log.info(f"Saved {settings.out / MODEL_FOLDER}")


def _learn(settings: TrainSettings, prepared: Prepared, fabric: Fabric, loggers: list[Logger]) -> dict[str, float]:
    start, examples, schedule = prepared.start, prepared.examples, prepared.schedule
    plan = make_plan(settings, start.architecture, fabric.device, fabric.world_size)
    plan = replace(fabric.broadcast(plan), device=fabric.device)  # all ranks must cut a step alike
    gc.collect()  # a sweep's last job may still hold the card's memory
    if start.checkpoint and settings.objective.regenerate:
        examples = regenerate(examples, start.checkpoint, settings, fabric)
        gc.collect()  # and so may the engine
    packing = Packing(plan.rows, plan.sparse, start.block_size)
    steps = Steps(
        examples.table, start.drafting, settings.objective.coverage, schedule.batch_size, packing, settings.seed,
        fabric.global_rank, fabric.world_size,
    )  # fmt: skip
    if plan.compile:
        log.info(f"The first step compiles, for a minute or two. A micro-batch has at most {plan.rows:,} rows")
    try:
        return fit(Learner(start, settings, plan, fabric), steps, schedule, settings, loggers)
    except torch.OutOfMemoryError:
        raise BitMTPError(
            f"the GPU ran out of memory: try trainer.micro_batch_rows below {plan.rows}, "
            "trainer.gradient_checkpointing=true, or trainer=fsdp on more GPUs"
        ) from None
