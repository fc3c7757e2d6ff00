"""Opening the model and data, and checking them, before the run's folder is touched. Fast checks come first."""

import logging
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from bitmtp.data.cache import Examples, cache_key
from bitmtp.data.examples import texts, tokenize
from bitmtp.data.held_out import held_out_count, split
from bitmtp.data.preview import CLOSE, OPEN, marked
from bitmtp.data.records import Records, cached_commits, open_records
from bitmtp.data.settings import Corpus, DataSettings
from bitmtp.errors import BitMTPError
from bitmtp.models.architecture import STATED, Architecture
from bitmtp.models.checkpoint import Checkpoint, model_files
from bitmtp.models.messages import RENDERING_VERSION
from bitmtp.models.source import MODEL_FOLDER, locate
from bitmtp.training.checkpoints import read_progress
from bitmtp.training.objective import objective_class
from bitmtp.training.resources import require_compiler, require_disk, require_memory
from bitmtp.training.runs import RECORD, Inputs, UnfinishedRun
from bitmtp.training.settings import Schedule, TrainSettings
from bitmtp.training.start import Start, from_checkpoint, from_scratch, random_architecture

log = logging.getLogger(__name__)
TOKENIZER_RECORDS = 100_000


class InputsChanged(BitMTPError):
    """An unfinished run cannot resume, because its data or starting model has changed."""

    remedy = "Restore it"


class ReadOtherwise(InputsChanged):
    """The run's data is unchanged, but this version of BitMTP makes different examples from it."""

    remedy = "Finish it with that release"


class Prepared(NamedTuple):
    out: Path
    steps_done: int
    inputs: Inputs
    start: Start
    parts: list[tuple[Corpus, Examples]]
    examples: Examples  # all corpora joined, without the held-out examples
    held_out: Examples | None
    schedule: Schedule

    def summary(self) -> str:
        start, schedule = self.start, self.schedule
        data = f"{len(self.parts)} corpora" if len(self.parts) > 1 else self.parts[0][0]
        held_out = f", with {len(self.held_out):,} others held out" if self.held_out else ""
        size = f"{start.architecture.parameters / 1e6:,.1f}M parameters"
        trained = f"a drafter for a frozen model of {size}" if start.frozen else f"{size} from {start.kind} weights"
        return (
            f"{trained}: {schedule.steps:,} "
            f"steps of {schedule.batch_size} examples out of {len(self.examples):,} from {data}{held_out}, "
            f"at a learning rate of {schedule.peak_learning_rate:.2g}"
        )

    def show(self) -> None:
        log.info(f"A dry run. It would train {self.summary()}. Supervised tokens are in {OPEN} {CLOSE}.")
        for corpus, part in self.parts:
            log.info(f"\nThe first of {len(part):,} examples from {corpus}:\n{marked(part, 0, self.start.chat)}")


def prepare(settings: TrainSettings, unfinished: list[UnfinishedRun], device: torch.device, ranks: int) -> Prepared:
    """Prepares to resume the first unfinished run whose inputs are unchanged, or else to start a new run."""
    objective_class(settings.objective)  # a wrong name should fail now
    for run in unfinished:
        try:
            return _prepare(settings.model_copy(update={"out": run.folder}), run.inputs, device, ranks)
        except InputsChanged as change:
            if run.folder == settings.out:
                advice = f"{change.remedy}, or choose another out="
                raise BitMTPError(f"cannot resume {run.folder}: {change}. {advice}") from None
            log.warning(f"Not resuming {run.folder}, which has these settings: {change}")
    return _prepare(settings, None, device, ranks)


def _prepare(settings: TrainSettings, earlier: Inputs | None, device: torch.device, ranks: int) -> Prepared:
    steps_done = progress.step if earlier and (progress := read_progress(settings.out)) else 0
    pinned = _completed(earlier, settings) if earlier else Inputs(sample_seed=settings.seed)
    checkpoint = _open_model(settings, pinned, device, ranks)
    model_hash = checkpoint.source.content_hash() if checkpoint else None
    if pinned.model_hash not in (None, model_hash):
        raise InputsChanged(f"its starting model, {settings.model.path}, has changed since it began")

    corpora = _open_data(settings.data, pinned)
    training = corpora[: len(settings.data.corpora())]
    if checkpoint:
        start = from_checkpoint(
            checkpoint, settings.model, settings.objective, pinned.quantization if steps_done else None
        )
    else:
        samples = (records.at_most(TOKENIZER_RECORDS // len(training), pinned.sample_seed) for records in training)
        start = from_scratch(settings.model, settings.objective, (text for part in samples for text in texts(part)))
    if steps_done and not pinned.model_hash:
        _require_same_start(start, checkpoint, settings)

    max_length = min(settings.data.max_length, start.architecture.context)
    only_prompts = start.frozen and bool(settings.objective.regenerate)
    options = max_length, only_prompts, settings.data.max_splits, start.architecture.config.vocab_size
    tokenised = [(records.corpus, tokenize(records, start.chat, *options)) for records in corpora]
    parts, given = tokenised[: len(training)], tokenised[len(training) :]
    examples = Examples.join([part for _, part in parts])
    count = earlier.held_out if earlier else held_out_count(settings.data, examples)
    examples, held_out = split(examples, count)
    if steps_done:
        _require_same_examples(pinned, examples, [notice for _, part in parts for notice in part.notices])
    if given:
        [(corpus, held_out)] = given
        if seen := np.isin(held_out.hashes(), examples.hashes()).sum():
            log.warning(f"{seen:,} of the {len(held_out):,} examples in {corpus} are in the training data too")

    schedule = settings.schedule(start.kind, start.architecture.config.hidden_size, len(examples), len(held_out or ()))
    if not settings.dry_run:
        require_disk(settings, start.architecture, -(-schedule.steps // settings.trainer.checkpoint_every))
    inputs = Inputs(
        data_version=_version(corpora),
        data_commits=[records.commit for records in corpora],
        sample_seed=pinned.sample_seed,
        held_out=count,
        model_commit=checkpoint.source.revision if checkpoint else None,
        model_hash=model_hash,
        quantization=start.scheme,
        examples=len(examples),
        rendering=RENDERING_VERSION,
    )
    return Prepared(settings.out, steps_done, inputs, start, parts, examples, held_out, schedule)


def _open_model(settings: TrainSettings, pinned: Inputs, device: torch.device, ranks: int) -> Checkpoint | None:
    """Fetches the config first, so that a model that does not fit is refused before its weights are downloaded."""
    model = settings.model
    source = locate(model.path, pinned.model_commit or model.revision, ["config.json"]) if model.path else None
    if source:
        architecture = Architecture.from_dict(model_files(source.path).config)
    else:
        architecture = random_architecture(model, settings.objective)
    if not settings.dry_run:
        require_compiler(settings, architecture, device)
        require_memory(settings, architecture, device, ranks)
        require_disk(settings, architecture)
    if not source:
        return None
    checkpoint = Checkpoint(locate(source.name, source.revision), model.weights, model.int8_activations, model.thinking)
    if not settings.dry_run:
        for _ in checkpoint.model.checked_weights(device):  # find a damaged tensor before the slow tokenising
            pass
    return checkpoint


def _open_data(data: DataSettings, pinned: Inputs) -> list[Records]:
    """Opens the training corpora and any validation corpus, at the versions with which the run began."""
    corpora = [*data.corpora(), *filter(None, [data.validation_corpus()])]
    open_at = cache(lambda corpus, commit: open_records(corpus, pinned.sample_seed, commit))

    def candidates() -> Iterator[Sequence[str | None]]:
        if pinned.data_version and not pinned.data_commits:  # old runs recorded no commits: try the cached ones
            yield from product(*(cached_commits(corpus) or (None,) for corpus in corpora))
        yield pinned.data_commits or [None] * len(corpora)

    for commits in candidates():
        opened = list(map(open_at, corpora, commits))
        if pinned.data_version in (None, _version(opened)):
            return opened
    raise InputsChanged("the data has changed since it began")


def _version(corpora: list[Records]) -> str:
    return cache_key(*(records.version for records in corpora))


def _saved_model(run: Path) -> Checkpoint | None:
    return Checkpoint(locate(run / MODEL_FOLDER)) if (run / MODEL_FOLDER).is_dir() else None


def _completed(inputs: Inputs, settings: TrainSettings) -> Inputs:
    """A run of format 1 or 2 recorded its quantiser and its model's commit only in its model folder."""
    if inputs.quantization or not (saved := _saved_model(settings.out)):
        return inputs
    origin = saved.model.origin
    commit = origin.revision if origin and origin.name == settings.model.path else None
    return inputs.model_copy(update={"quantization": saved.model.quantization, "model_commit": commit})


def _require_same_examples(pinned: Inputs, examples: Examples, notices: list[str]) -> None:
    changes = notices if pinned.rendering != RENDERING_VERSION else []
    if pinned.examples not in (None, len(examples)):
        changes = [f"it gives {len(examples):,} examples, not {pinned.examples:,}", *changes]
    if changes:
        raise ReadOtherwise(f"the release that began it read its data differently (now {changes[0]})")


def _require_same_start(start: Start, checkpoint: Checkpoint | None, settings: TrainSettings) -> None:
    """Checks a starting model without a recorded hash: a learned tokenizer, or a run of format 1 or 2."""
    if saved := _saved_model(settings.out):
        configs = start.architecture.config, saved.model.architecture.config
        same_config = all(getattr(configs[0], key) == getattr(configs[1], key) for key in STATED)
        if not same_config or start.chat.backend.get_vocab() != saved.chat().backend.get_vocab():
            if not checkpoint:
                raise ReadOtherwise("the release that began it learned another tokenizer from its data")
            raise InputsChanged("its starting model has another config or tokenizer than when it began")
    if checkpoint and settings.objective.learns_from_start and not checkpoint.source.revision:
        written = max(entry.file.stat().st_mtime for entry in checkpoint.shards.entries.values())
        if written > (record := settings.out / RECORD).stat().st_mtime:
            raise InputsChanged(f"its starting model is newer than {record} (if it is only a copy, touch that file)")
