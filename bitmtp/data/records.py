"""A corpus as a stream of records, wherever it is kept."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from datasets import load_dataset
from pyarrow.parquet import ParquetFile

from bitmtp.data.formats import Numbered, Record, read_text_file
from bitmtp.data.settings import EMBEDDED, Corpus
from bitmtp.data.stories import stories
from bitmtp.errors import BitMTPError, briefly
from bitmtp.files import hash_files


@dataclass(frozen=True)
class Records:
    corpus: Corpus
    version: str  # changes with the content
    unit: str  # what a record's number counts
    read: Callable[[], Numbered]

    def __iter__(self) -> Numbered:
        with _reading(self.corpus):
            yield from islice(self.read(), self.corpus.limit)


def open_records(corpus: Corpus) -> Records:
    if corpus.path == EMBEDDED:
        return Records(corpus, EMBEDDED, "record", lambda: _numbered(_embedded()))
    if (file := corpus.file()) is None:
        with _reading(corpus, " from the Hub (for a local copy, pass data.path=FILE)"):
            dataset = load_dataset(corpus.path, corpus.name, split=corpus.split)
        return Records(corpus, dataset._fingerprint, "record", lambda: _numbered(dataset))
    version = hash_files([file])
    if file.suffix.lower() == ".parquet":
        return Records(corpus, version, "record", lambda: _numbered(_parquet(file)))
    return Records(corpus, version, "line", lambda: read_text_file(file))


def _embedded() -> Iterator[Record]:
    return ({"question": story.question, "answer": story.solution} for story in stories("train"))


def _parquet(path: Path) -> Iterator[Record]:
    with ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        for batch in file.iter_batches(1024):
            yield from batch.to_pylist()


def _numbered(rows: Iterable[Record]) -> Numbered:
    return enumerate(map(_without_nulls, rows), 1)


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
