"""The on-disk cache of tokenised examples. It lies inside the `datasets` cache, and is memory-mapped."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import xxhash
from filelock import FileLock

from bitmtp.files import hash_files, read_json, remove_drafts, staged, write_json

# `hash` covers the conversation's text, so it is the same under every tokenizer. `part` numbers a chat's examples.
SCHEMA = pa.schema(
    {"ids": pa.list_(pa.int32()), "in_reply": pa.list_(pa.bool_()), "hash": pa.int64(), "part": pa.int32()}
)
EXAMPLES, NOTES = "examples.arrow", "notes.json"
TOKENISING_CODE = ("data/*.py", "models/chat.py", "models/messages.py", "models/template.py", "files.py")
Notes = dict[str, Any]  # statistics that are stored with a cache entry


@dataclass(frozen=True)
class Examples:
    table: datasets.Dataset  # SCHEMA's columns, as NumPy arrays
    key: str  # changes with the content
    notices: tuple[str, ...] = ()  # warnings about how the examples differ from their records

    @classmethod
    def join(cls, parts: list["Examples"]) -> "Examples":
        table = datasets.concatenate_datasets([part.table for part in parts])
        return cls(table, cache_key(*(part.key for part in parts)))

    def __len__(self) -> int:
        return len(self.table)

    def hashes(self) -> np.ndarray:
        return self.column("hash")

    def column(self, name: str) -> np.ndarray:
        return self.table.with_format("arrow", [name])[:][name].to_numpy()

    def select(self, indices: np.ndarray) -> "Examples":
        return Examples(self.table.select(indices), cache_key(self.key, xxhash.xxh128_hexdigest(indices.tobytes())))


def cache_key(*inputs: object) -> str:
    return xxhash.xxh128_hexdigest(json.dumps(inputs, default=str).encode())


def cached(key: str, make: Callable[[Notes], Iterable[pa.RecordBatch]]) -> tuple[Examples | None, Notes]:
    """Returns the examples that `make` yields, if any, and its notes. One rank builds an entry while others wait."""
    folder = Path(datasets.config.HF_DATASETS_CACHE, "bitmtp", f"{key}-{_code_version()}")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.is_dir():
            remove_drafts(folder)
            with staged(folder) as draft:
                draft.mkdir()
                notes: Notes = {}
                with pa.ipc.new_stream(draft / EXAMPLES, SCHEMA) as writer:
                    for batch in make(notes):
                        if len(batch):
                            writer.write(batch)
                write_json(draft / NOTES, notes)
    table = datasets.Dataset.from_file(str(folder / EXAMPLES))
    return Examples(table.with_format("numpy"), key) if len(table) else None, read_json(folder / NOTES)


@cache
def _code_version() -> str:
    """A hash of the tokenising code, so that an upgrade or an edit invalidates the cache."""
    package = Path(__file__).parents[1]
    return hash_files(file for pattern in TOKENISING_CODE for file in sorted(package.glob(pattern)))[:8]
