"""A training run, from settings to a finished folder."""

import gc
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import CSVLogger, Logger, WandbLogger
from lightning.pytorch.profilers import Profiler

from bitmtp.devices import describe_device, pick_device
from bitmtp.errors import BitMTPError, briefly
from bitmtp.models.source import MODEL_FOLDER
from bitmtp.tracking import wandb_run
from bitmtp.training.callbacks import (
    FlipRate,
    MeanLosses,
    MonitorCheck,
    StepBar,
    Summary,
    Throughput,
    require_monitored,
)
from bitmtp.training.card import ModelCard
from bitmtp.training.checkpoints import Checkpointer, ResumeIO
from bitmtp.training.data import ChatDataModule
from bitmtp.training.distributed import Ranks
from bitmtp.training.drafter import DrafterModule
from bitmtp.training.launch import Signals, launch
from bitmtp.training.module import Diverged
from bitmtp.training.plan import make_plan, out_of_memory
from bitmtp.training.prepare import Prepared, prepare
from bitmtp.training.qat import QATModule
from bitmtp.training.runs import RESUME, claimed, record_run, unfinished_runs
from bitmtp.training.settings import TrainSettings

log = logging.getLogger(__name__)
Instantiate = Callable[[dict[str, Any]], object]  # builds one entry of the `callbacks` config


def train(settings: TrainSettings, set_up_logging: Callable[[], None], instantiate: Instantiate) -> None:
    """Trains a model, resuming an unfinished run with these settings if there is one."""
    settings, device = settings.with_recipe(), pick_device(settings.device)
    if settings.objective.drafter and settings.trainer.strategy == "fsdp":
        raise BitMTPError("a drafter is too small to be worth sharding: use trainer=ddp")
    if settings.dry_run:
        _users_callbacks(settings, instantiate)
        return prepare(settings, [], device, 1).show()
    launch(partial(_run_on_rank, settings, set_up_logging, instantiate), settings.trainer, device)


def build_trainer(
    settings: TrainSettings, prepared: Prepared, strategy: Ranks, loggers: list[Logger], extras: list[Any]
) -> Trainer:
    """`extras` holds the callbacks and at most one profiler."""
    callbacks = [extra for extra in extras if isinstance(extra, Callback)]
    return Trainer(
        strategy=strategy,
        accelerator=strategy.root_device.type,
        devices=strategy.num_processes,
        num_nodes=strategy.num_nodes,
        plugins=ResumeIO(),
        default_root_dir=settings.out,
        logger=loggers,
        callbacks=callbacks,
        profiler=next((extra for extra in extras if isinstance(extra, Profiler)), None),
        max_steps=prepared.schedule.steps,
        log_every_n_steps=settings.trainer.log_every,
        val_check_interval=prepared.schedule.validate_every,
        check_val_every_n_epoch=None,
        limit_val_batches=1.0 if prepared.held_out else 0,
        num_sanity_val_steps=0 if prepared.steps_done else -1,  # validation at step 0
        use_distributed_sampler=False,
        enable_checkpointing=any(isinstance(callback, Checkpointer) for callback in callbacks),
        enable_progress_bar=any(isinstance(callback, ProgressBar) for callback in callbacks),
        enable_model_summary=False,
        enable_autolog_hparams=False,
    )


def _run_on_rank(
    settings: TrainSettings, set_up_logging: Callable[[], None], instantiate: Instantiate, strategy: Ranks
) -> None:
    """Only rank 0 logs and writes files."""
    set_up_logging()
    strategy.join()
    first, device, ranks = strategy.is_global_zero, strategy.root_device, strategy.world_size
    if not first:
        logging.getLogger("bitmtp").setLevel(logging.ERROR)
    if device.type == "cuda":
        gc.collect()  # a sweep's previous job may still hold GPU memory
    extras = _users_callbacks(settings, instantiate)
    out, new_out, unfinished = strategy.broadcast((settings.out, settings.new_out, first and unfinished_runs(settings)))
    prepared = prepare(settings.model_copy(update={"out": out, "new_out": new_out}), unfinished or [], device, ranks)
    settings, seen = settings.model_copy(update={"out": prepared.out}), (prepared.steps_done, prepared.inputs)
    if seen != strategy.broadcast(seen):
        raise BitMTPError(f"the nodes see different data, models or checkpoints; {settings.out} must be shared")
    if not prepared.held_out:
        require_monitored(extras, [])
    facts = {
        "steps": prepared.schedule.steps,
        "learning_rate": prepared.schedule.peak_learning_rate,
        **prepared.inputs.model_dump(),
    }

    with Signals() as signals, ExitStack() as stack:
        loggers: list[Logger] = [CSVLogger(settings.out, name="logs", flush_logs_every_n_steps=1)]
        if first:
            stack.enter_context(claimed(settings))
            _announce(settings, prepared, device, ranks)
            record_run(settings, finished=False, **facts)
            config = settings.model_dump(mode="json")
            if run := stack.enter_context(wandb_run(settings.logger, settings.out, "train", config)):
                run.define_metric("*", step_metric="trainer/global_step")  # Lightning sets this only on runs it creates
                loggers.append(WandbLogger(experiment=run, save_dir=settings.out))
        card = ModelCard(settings, prepared, summary := Summary())
        checkpointer = Checkpointer(settings, signals, card.write)
        meters = MeanLosses(), FlipRate(), Throughput()
        callbacks = [MonitorCheck(), *extras, *meters, summary, card, StepBar(), checkpointer]
        trainer = build_trainer(settings, prepared, strategy, loggers, callbacks)
        try:
            _fit(trainer, settings, prepared)
        except Diverged as error:
            kept = f" {settings.out} holds the weights after step {checkpointer.saved_step:,}."
            raise BitMTPError(f"{error}.{kept * bool(checkpointer.saved_step)} Lower trainer.learning_rate") from None
        if first:
            facts |= {"steps": trainer.global_step, "start_metrics": summary.first, "metrics": summary.latest}
            record_run(settings, finished=True, **facts)
            if not settings.trainer.keep_latents:
                (settings.out / RESUME).unlink(missing_ok=True)  # saved earlier on a signal
            _conclude(settings, prepared, summary, trainer.global_step)


def _fit(trainer: Trainer, settings: TrainSettings, prepared: Prepared) -> None:
    device = trainer.strategy.root_device
    plan = make_plan(settings, prepared.start.architecture, device, trainer.world_size)
    plan = replace(trainer.strategy.broadcast(plan), device=device)  # all ranks must use the same micro-batches
    if plan.compile:
        torch.compiler.reset()  # a sweep's earlier jobs would count towards the recompilation limit
        log.info(
            f"The first step compiles for a minute or two. A micro-batch has at most {plan.micro_batch_rows:,} tokens"
        )
    module_class = DrafterModule if prepared.start.frozen else QATModule
    module = module_class(settings, prepared.start, prepared.schedule, plan)
    data = ChatDataModule(settings, prepared, plan)
    try:
        trainer.fit(module, datamodule=data, ckpt_path=settings.out / RESUME if prepared.steps_done else None)
    except torch.OutOfMemoryError:
        raise out_of_memory(settings, plan) from None


def _users_callbacks(settings: TrainSettings, instantiate: Instantiate) -> list[Any]:
    made = []
    for name, config in settings.callbacks.items():
        try:
            made += [instantiate(config)] if config is not None else []
        except Exception as error:  # a constructor may raise anything
            raise BitMTPError(f"cannot make callbacks.{name}: {briefly(error.__cause__ or error)}") from error
        if config is not None and not isinstance(made[-1], Callback | Profiler):
            raise BitMTPError(f"callbacks.{name}._target_ must name a callback or a profiler of lightning.pytorch")
    if sum(isinstance(extra, Profiler) for extra in made) > 1:
        raise BitMTPError("callbacks names several profilers, and a run takes one")
    return made


def _announce(settings: TrainSettings, prepared: Prepared, device: torch.device, ranks: int) -> None:
    others = "" if settings.trainer.strategy == "single" else f" x {ranks} ({settings.trainer.strategy})"
    log.info(f"Training {prepared.summary()}, on {describe_device(device)}{others}")
    if prepared.start.kind == "float":
        log.warning(
            "This is a float model, and training rounds it to ternary weights. That destroys most of what it knows, "
            "and only long training wins it back. To make it faster and leave it as it is, use objective=drafter"
        )
    if prepared.steps_done:
        log.info(f"Resuming {settings.out} after step {prepared.steps_done:,}")
    elif (settings.out / MODEL_FOLDER).exists():
        log.warning(f"{settings.out} has no {RESUME}, so it starts again from step 0")


def _conclude(settings: TrainSettings, prepared: Prepared, summary: Summary, step: int) -> None:
    if step < prepared.schedule.steps:
        log.info(f"A callback stopped the run after step {step:,} of {prepared.schedule.steps:,}")
    if "val/loss" in summary.latest:
        log.info(summary.table(step))
    log.info(f"Saved {settings.out / MODEL_FOLDER}")
    if damage := summary.damage():
        log.warning(damage)
    elif prepared.start.kind == "float" and not prepared.held_out:
        log.warning("Warning: nothing was held out, so the loss from quantisation is unknown. Set data.validation")
