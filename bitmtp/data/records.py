"""A corpus as a stream of records, wherever it is kept."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset, load_dataset
from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name
from pyarrow.parquet import ParquetFile

from bitmtp.data.formats import Numbered, Record, read_text_file
from bitmtp.data.settings import EMBEDDED, Corpus
from bitmtp.data.stories import stories
from bitmtp.errors import BitMTPError, briefly
from bitmtp.files import hash_files


class Sample(NamedTuple):
    """Which records are used."""

    size: int
    seed: int | None  # None takes the first ones

    def indices(self, records: int) -> list[int]:
        """A corpus is often grouped by source, so its head is no fair sample. A smaller sample lies within a larger."""
        return sorted(np.random.default_rng(self.seed).permutation(records)[: self.size].tolist())


@dataclass(frozen=True)
class Records:
    corpus: Corpus
    sample: Sample | None
    version: str  # changes with the content
    unit: str  # what a record's number counts
    read: Callable[[], Numbered]
    dataset: Dataset | None = None  # from the Hub

    def __iter__(self) -> Numbered:
        with _reading(self.corpus):
            if self.sample is None or self.sample.seed is None:
                yield from islice(self.read(), self.sample and self.sample.size)
            elif self.dataset is not None:
                indices = self.sample.indices(len(self.dataset))
                yield from _numbered(self.dataset.select(indices), indices)
            else:  # two passes, so that no record need be held
                wanted = set(self.sample.indices(sum(1 for _ in self.read())))
                yield from (record for index, record in enumerate(self.read()) if index in wanted)

    def at_most(self, size: int, seed: int | None) -> "Records":
        return replace(self, sample=Sample(min(size, self.corpus.limit or size), seed))

    @property
    def commit(self) -> str | None:
        """Of a Hub data set. The `datasets` library names the folder of its cache after it."""
        folders = [Path(file["filename"]).parent.name for file in self.dataset.cache_files] if self.dataset else []
        return next((name for name in folders if re.fullmatch("[0-9a-f]{40}", name)), None)


def open_records(corpus: Corpus, seed: int | None = 0, commit: str | None = None) -> Records:
    """`seed` draws the sample that `corpus.limit` asks for. `commit` overrides a Hub data set's revision."""
    records = partial(Records, corpus, Sample(corpus.limit, seed) if corpus.limit else None)
    if corpus.path == EMBEDDED:
        return records(EMBEDDED, "record", lambda: _numbered(_embedded()))
    if (file := corpus.file()) is None:
        with _reading(corpus, " from the Hub (for a local copy, pass data.path=FILE)"):
            dataset = load_dataset(corpus.path, corpus.name, split=corpus.split, revision=commit or corpus.revision)
        return records(dataset._fingerprint, "record", lambda: _numbered(dataset), dataset)
    version = hash_files([file])
    if file.suffix.lower() == ".parquet":
        return records(version, "record", lambda: _numbered(_parquet(file)))
    return records(version, "line", lambda: read_text_file(file))


def cached_commits(corpus: Corpus) -> list[str]:
    """Those of a Hub data set that this machine has fetched, newest first."""
    if corpus.path == EMBEDDED or corpus.file():
        return []
    repository = repo_folder_name(repo_id=corpus.path, repo_type="dataset")
    snapshots = Path(constants.HF_HUB_CACHE, repository).glob("snapshots/*")
    return [folder.name for folder in sorted(snapshots, key=lambda folder: -folder.stat().st_mtime)]


def _embedded() -> Iterator[Record]:
    return ({"question": story.question, "answer": story.solution} for story in stories("train"))


def _parquet(path: Path) -> Iterator[Record]:
    with ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        for batch in file.iter_batches(1024):
            yield from batch.to_pylist()


def _numbered(rows: Iterable[Record], indices: Iterable[int] | None = None) -> Numbered:
    return ((index + 1, _without_nulls(row)) for index, row in zip(indices or count(), rows, strict=False))


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object the keys of all others, with nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


@contextmanager
def _reading(corpus: Corpus, place: str = "") -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise BitMTPError(f"cannot read {corpus}: it is not UTF-8 text; save it as that, or as Parquet") from None
    except Exception as error:  # each format and transport has its own
        raise BitMTPError(f"cannot read {corpus}{place}: {briefly(error.__cause__ or error)}") from error
