"""All of a run that can be settled before weights are read or its folder is touched."""

import logging
from typing import NamedTuple

from bitmtp.data.cache import Examples, cache_key
from bitmtp.data.examples import texts, tokenize
from bitmtp.data.preview import CLOSE, OPEN, marked
from bitmtp.data.records import open_records
from bitmtp.data.settings import Corpus
from bitmtp.models.checkpoint import Checkpoint
from bitmtp.models.source import Source
from bitmtp.training.objective import objective_class
from bitmtp.training.schedule import Schedule, make_schedule
from bitmtp.training.settings import TrainSettings
from bitmtp.training.start import Start, from_checkpoint, from_scratch

log = logging.getLogger(__name__)
TOKENIZER_RECORDS = 100_000


class Prepared(NamedTuple):
    start: Start
    parts: list[tuple[Corpus, Examples]]
    examples: Examples  # all the parts
    data_version: str
    schedule: Schedule

    def summary(self) -> str:
        start, schedule = self.start, self.schedule
        data = f"{len(self.parts)} corpora" if len(self.parts) > 1 else self.parts[0][0]
        return (
            f"{start.architecture.parameters / 1e6:,.1f}M parameters from {start.kind} weights: {schedule.steps:,} "
            f"steps of {schedule.batch_size} examples out of {len(self.examples.table):,} from {data}, "
            f"at a learning rate of {schedule.peak:.2g}"
        )

    def show(self) -> None:
        log.info(f"A dry run. It would train {self.summary()}. Supervised tokens are in {OPEN} {CLOSE}.")
        for corpus, part in self.parts:
            log.info(f"\nThe first of {len(part.table):,} examples from {corpus}:\n{marked(part, 0, self.start.chat)}")


def prepare(settings: TrainSettings, source: Source | None) -> Prepared:
    objective_class(settings.objective)  # a wrong name should fail now
    checkpoint = Checkpoint(source, settings.model.weights, settings.model.int8_activations) if source else None
    corpora = [open_records(corpus) for corpus in settings.data.corpora()]
    if checkpoint:
        start = from_checkpoint(checkpoint, settings.model, settings.objective)
    else:
        sample = (text for records in corpora for text in texts(records, TOKENIZER_RECORDS // len(corpora)))
        start = from_scratch(settings.model, settings.objective, sample)
    max_length = min(settings.data.max_length, start.architecture.context)
    parts = [(records.corpus, tokenize(records, start.chat, max_length)) for records in corpora]
    examples = Examples.join([part for _, part in parts])
    schedule = make_schedule(settings.trainer, start, len(examples.table))
    return Prepared(start, parts, examples, cache_key(*(records.version for records in corpora)), schedule)
