"""A corpus as a stream of records, from local files, the Hub or the embedded task."""

import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from os.path import commonpath
from pathlib import Path
from textwrap import shorten
from typing import NamedTuple

import numpy as np
from datasets import Dataset, load_dataset
from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name

from bitmtp.data.cache import cache_key
from bitmtp.data.conversations import layout_columns
from bitmtp.data.formats import Numbered, Record, numbered, read_file, reading
from bitmtp.data.paths import ARROW, RECORDS, local_files, suffix
from bitmtp.data.settings import EMBEDDED, Corpus
from bitmtp.data.stories import stories
from bitmtp.files import hash_files

log = logging.getLogger(__name__)


class Sample(NamedTuple):
    """The subset of records that `data.limit` selects."""

    size: int
    seed: int | None  # None takes the first ones

    def indices(self, records: int) -> list[int]:
        """Random indices, since corpora are often sorted by source. A smaller sample is a subset of a larger one."""
        return sorted(np.random.default_rng(self.seed).permutation(records)[: self.size].tolist())


@dataclass(frozen=True)
class Records:
    corpus: Corpus
    sample: Sample | None
    version: str  # changes with the content
    unit: str  # "line" or "record", for messages
    read: Callable[[], Numbered]
    dataset: Dataset | None = None  # from the Hub

    def __iter__(self) -> Numbered:
        with reading(self.corpus):
            if self.sample is None or self.sample.seed is None:
                yield from islice(self.read(), self.sample and self.sample.size)
            elif self.dataset is not None:
                indices = self.sample.indices(len(self.dataset))
                yield from numbered(self.dataset.select(indices), indices)
            else:  # count the records first, so that none has to stay in memory
                wanted = set(self.sample.indices(sum(1 for _ in self.read())))
                yield from (record for index, record in enumerate(self.read()) if index in wanted)

    def at_most(self, size: int, seed: int | None) -> "Records":
        return replace(self, sample=Sample(min(size, self.corpus.limit or size), seed))

    @property
    def commit(self) -> str | None:
        """A Hub data set's commit. The `datasets` library names its cache folder after it."""
        folders = [Path(file["filename"]).parent.name for file in self.dataset.cache_files] if self.dataset else []
        return next((name for name in folders if re.fullmatch("[0-9a-f]{40}", name)), None)


def open_records(corpus: Corpus, seed: int | None = 0, commit: str | None = None) -> Records:
    """`seed` draws the sample that `corpus.limit` asks for. `commit` overrides a Hub data set's revision."""
    records = partial(Records, corpus, Sample(corpus.limit, seed) if corpus.limit else None)
    if corpus.path == EMBEDDED:
        return records(EMBEDDED, "record", lambda: numbered(_embedded()))
    if (files := local_files(corpus)) is None:
        with reading(corpus, " from the Hub (for a local copy, pass data.path=FILE)"):
            dataset = load_dataset(corpus.path, corpus.name, split=corpus.split, revision=commit or corpus.revision)
        return records(dataset._fingerprint, "record", lambda: numbered(dataset), dataset)
    if files.left_out:
        names = shorten(", ".join(map(str, files.left_out)), 240)
        log.warning(f"Left out {len(files.left_out):,} files of another kind or split in {corpus}: {names}")
    unit = "record" if suffix(files.used[0]) in ARROW else "line"
    return records(_version(files.used), unit, partial(_read_files, files.used, layout_columns(corpus.columns)))


def cached_commits(corpus: Corpus) -> list[str]:
    """The commits of a Hub data set that this machine has downloaded, newest first."""
    if corpus.path == EMBEDDED or local_files(corpus):
        return []
    repository = repo_folder_name(repo_id=corpus.path, repo_type="dataset")
    snapshots = Path(constants.HF_HUB_CACHE, repository).glob("snapshots/*")
    return [folder.name for folder in sorted(snapshots, key=lambda folder: -folder.stat().st_mtime)]


def _embedded() -> Iterator[Record]:
    return ({"question": story.question, "answer": story.solution} for story in stories("train"))


def _version(files: list[Path]) -> str:
    """A hash of the files. It includes their names where those matter: for shards, and for a .txt renamed to .csv."""
    if len(files) == 1 and suffix(files[0]) in RECORDS:
        return hash_files(files)
    return cache_key(*((file.name, hash_files([file])) for file in files))


def _read_files(files: list[Path], known_columns: set[str]) -> Numbered:
    shared = commonpath(files)
    for file in files:
        with reading(file):
            records, name = read_file(file, known_columns), file.relative_to(shared)
            yield from records if len(files) == 1 else ((f"{number} of {name}", record) for number, record in records)
