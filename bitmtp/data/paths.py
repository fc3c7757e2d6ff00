"""Resolving a data path to files. This module imports quickly, so that a wrong path fails at once."""

import os
import re
from glob import escape, glob
from pathlib import Path
from typing import NamedTuple

from bitmtp.data.settings import EMBEDDED, Corpus
from bitmtp.errors import BitMTPError
from bitmtp.files import CODECS, user_path
from bitmtp.models.source import looks_like_hub_id

JSON, TABLES, ARROW, TEXT = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv"), (".parquet", ".arrow"), (".txt", ".md")
RECORDS = JSON + TABLES + ARROW
# Files that Excel, Spark, `datasets` and a data set's authors keep beside the data.
METADATA = re.compile(r"(?i)~\$.*|_success|(readme|licen[cs]e|notice)(\.\w+)?|(state|dataset_(infos?|dict))\.json")
SPLIT_NAME = re.compile(r"(?<![a-z])(train|test|valid(?:ation)?|val|dev|eval)(?![a-z])")


class LocalFiles(NamedTuple):
    used: list[Path]
    left_out: list[Path]


def suffix(path: Path) -> str:
    """The file's extension in lower case, ignoring a compression suffix such as .gz."""
    return (path.with_suffix("") if path.suffix.lower() in CODECS else path).suffix.lower()


def local_files(corpus: Corpus) -> LocalFiles | None:
    """The files that a file name, folder or pattern refers to. None for the embedded task or a Hub id."""
    path = user_path(corpus.path)
    if corpus.path == EMBEDDED:
        return None
    if path.is_file():
        return LocalFiles([path], [])
    if not path.exists() and suffix(path) not in RECORDS + TEXT and looks_like_hub_id(corpus.path):
        return None
    found = _matches(escape(str(path)) if path.exists() else str(path))
    if not found:
        raise BitMTPError(f"data path {corpus.path} is not a file, and holds or matches none")
    records, texts = ([file for file in found if suffix(file) in kind] for kind in (RECORDS, TEXT))
    used = records or texts or found  # reading an unsupported file gives an error that explains why
    if path.is_dir():
        used = _of_split(used, path, corpus.split, only_if_named=not records)
    return LocalFiles(used, sorted({*found} - {*used}))


def _matches(pattern: str) -> list[Path]:
    """The files that match, or are inside folders that match, except hidden files and metadata."""
    for spelling in (pattern, pattern.replace("[", "[[]")):  # brackets may be a glob or part of a name
        names = glob(spelling, recursive=True) + glob(f"{spelling}/**", recursive=True)  # noqa: PTH207
        paths = [Path(name) for name in names if not name.endswith(os.sep)]
        if files := {path for path in paths if not path.is_dir() and not METADATA.fullmatch(path.name)}:
            return sorted(files)
    return []


def _of_split(files: list[Path], folder: Path, split: str, only_if_named: bool) -> list[Path]:
    """Selects one split's files from a downloaded data set. A file that names no split belongs to `train`.

    With `only_if_named`, keep all files unless one names `split`: a document's title may contain "test" by chance.
    """
    names = {file: file.relative_to(folder).as_posix().lower() for file in files}
    named = {file for file in files if re.search(rf"(?<![a-z]){re.escape(split.lower())}(?![a-z])", names[file])}
    unnamed = {file for file in files if not SPLIT_NAME.search(names[file])}
    if split == "train":
        return files if only_if_named and not named else sorted(named | unnamed) or files
    if not named and len(unnamed) < len(files):
        raise BitMTPError(f"no file in {folder} is named for the split {split!r}")
    return sorted(named) or files
