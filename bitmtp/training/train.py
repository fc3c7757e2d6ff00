"""A training run, from settings to a finished folder."""

import logging
import math

import torch
from datasets import Dataset
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger

from bitmtp.data.examples import tokenize
from bitmtp.data.records import conversation, load_records
from bitmtp.data.settings import EMBEDDED, DataSettings
from bitmtp.data.steps import Steps
from bitmtp.devices import describe_device, pick_device
from bitmtp.models.checkpoint import Checkpoint
from bitmtp.models.source import MODEL_FOLDER, Source
from bitmtp.training.callbacks import Checkpoints, Metrics
from bitmtp.training.loggers import open_loggers
from bitmtp.training.module import Schedule, TernaryModule
from bitmtp.training.resume import read_progress
from bitmtp.training.runs import RESUME, record_run
from bitmtp.training.settings import TrainerSettings, TrainSettings
from bitmtp.training.trainee import Trainee, from_checkpoint, from_scratch

log = logging.getLogger(__name__)
TOKENIZER_RECORDS = 100_000
EMBEDDED_EPOCHS = 3
LARGE_MODEL = 500e6  # parameters, from which activations are recomputed by default


def train(settings: TrainSettings, source: Source | None) -> None:
    """Train from `source`, or from random weights. An unfinished run in `settings.out` is resumed."""
    device, options = pick_device(settings.device), settings.trainer
    torch.manual_seed(settings.seed)
    checkpoint = Checkpoint(source, settings.model.weights, settings.model.int8_activations) if source else None
    data = _chosen_data(settings)
    records = load_records(data)
    if checkpoint:
        trainee = from_checkpoint(checkpoint, settings.model, settings.objective, options.latent_spread, device)
    else:
        sample = records.take(min(len(records), TOKENIZER_RECORDS))
        texts = (message[key] for record in sample for message in conversation(record) for key in ("role", "content"))
        trainee = from_scratch(settings.model, settings.objective, texts, device)
    examples = tokenize(records, trainee.chat, min(data.max_length, trainee.network.config.max_position_embeddings))

    epochs = options.epochs or (EMBEDDED_EPOCHS if data.path == EMBEDDED else 1)
    schedule = _schedule(options, trainee, math.ceil(epochs * len(examples) / options.batch_size))
    parameters = trainee.network.num_parameters()
    if options.gradient_checkpointing or (options.gradient_checkpointing is None and parameters > LARGE_MODEL):
        trainee.network.gradient_checkpointing_enable({"use_reentrant": False})
    log.info(
        f"Training {parameters / 1e6:,.1f}M parameters from {trainee.start} weights on {describe_device(device)}: "
        f"{schedule.steps:,} steps of {options.batch_size} examples out of {len(examples):,} from {data.path}, "
        f"at a learning rate of {schedule.peak:.2g}"
    )

    facts = {"steps": schedule.steps, "learning_rate": schedule.peak, "examples": len(examples)}
    record_run(settings, finished=False, **facts)
    with open_loggers(settings) as loggers:
        metrics = _fit(settings, trainee, examples, schedule, device, loggers)
    record_run(settings, finished=True, **facts, metrics=metrics)
    log.info(f"Saved {settings.out / MODEL_FOLDER}")


def _chosen_data(settings: TrainSettings) -> DataSettings:
    if settings.data.path:
        return settings.data
    default = settings.model.default_data if settings.model.path else None
    return settings.data.model_copy(update=default or {"path": EMBEDDED})


def _schedule(options: TrainerSettings, trainee: Trainee, steps_for_epochs: int) -> Schedule:
    steps = steps_for_epochs if options.max_steps is None else options.max_steps
    # A ternary model is fine-tuned as in the paper. Other starts have all their codes yet to learn.
    usual = {"ternary": 2e-5, "float": 5e-4, "random": 0.3 / trainee.network.config.hidden_size}
    decays = options.schedule == "linear" if options.schedule else trainee.start != "ternary"
    return Schedule(steps, options.learning_rate or usual[trainee.start], round(options.warmup * steps), decays)


def _fit(
    settings: TrainSettings,
    trainee: Trainee,
    examples: Dataset,
    schedule: Schedule,
    device: torch.device,
    loggers: list[Logger],
) -> dict[str, float]:
    options, done = settings.trainer, 0
    if progress := read_progress(settings.out):
        trainee.network.load_state_dict(progress.latents)
        done = progress.step
        log.info(f"Resuming after step {done:,}")
    if done == schedule.steps:
        trainee.save(settings.out / MODEL_FOLDER)
        return {}

    metrics = Metrics(trainee, options.log_every)
    trainer = Trainer(
        accelerator=device.type,
        devices=[device.index] if device.type == "cuda" else 1,
        max_steps=schedule.steps,
        logger=loggers,
        callbacks=[metrics, Checkpoints(trainee, settings.out, options.checkpoint_every, options.keep_latents)],
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        log_every_n_steps=1,
    )
    steps = Steps(
        examples,
        trainee.drafting,
        settings.objective.coverage,
        options.batch_size,
        options.micro_batch_rows,
        settings.seed,
    )
    loader = (steps[step] for step in range(done, schedule.steps))
    trainer.fit(
        TernaryModule(trainee, options, schedule),
        loader,
        ckpt_path=settings.out / RESUME if done else None,
        weights_only=True,
    )
    return metrics.latest
