"""Streaming the records of a data file, each with its line or record number."""

import csv
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, count, islice, product
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from bitmtp.data.paths import ARROW, JSON, TABLES, TEXT, suffix
from bitmtp.data.settings import Corpus
from bitmtp.errors import BitMTPError, briefly
from bitmtp.files import json_objects, open_text

Record = dict[str, Any]
Location = int | str  # a line or record number; with several files, as in "3 of part-2.jsonl"
Numbered = Iterator[tuple[Location, Record]]
TEXT_PIECE = 100_000  # characters
HEADER_SEARCH_LINES = 50  # how many lines to search for a table's header
SEPARATORS = ",\t;|"
NO_SEPARATOR = "\x1f"  # for a table with one column, in which commas are ordinary text
# Formats that we cannot read, by their magic bytes, since such files are often renamed.
UNREADABLE = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "an Excel workbook, another Office file or a zip archive; "
    "save a sheet as CSV UTF-8, or unpack an archive",
    (b"%PDF",): "a PDF; save its text as a .txt file",
    (b"version https://git-lfs",): "a Git LFS pointer; fetch the data with `git lfs pull`",
}


def read_file(path: Path, known_columns: Collection[str] = (), string_key: str | None = None) -> Numbered:
    """Yields a file's records. `known_columns`, in lower case, tell a table's header from any titles above it.

    With `string_key`, each bare JSON string or line of a text file becomes the record `{string_key: text}`.
    """
    with path.open("rb") as file:
        start = file.read(32)
    for signatures, kind in UNREADABLE.items():
        if start.startswith(signatures):
            raise ValueError(f"it is {kind}")
    if suffix(path) in ARROW:
        yield from numbered(row for batch in _arrow_batches(path) for row in batch.to_pylist())
        return
    with open_text(path) as file:
        opening = file.read(4096).lstrip()
    first_cells = re.split(f"[{SEPARATORS}]", opening.partition("\n")[0])
    # Spreadsheets and scripts also save records as .txt, which must not be learnt as prose.
    if suffix(path) in JSON or (suffix(path) not in TABLES and re.match(r'\[?\s*\{\s*"', opening)):
        with open_text(path) as file:
            yield from json_objects(file, string_key)
    elif suffix(path) in TABLES or _count_known(first_cells, known_columns) > 1:
        yield from _table(path, known_columns)
    elif suffix(path) in TEXT:
        yield from _lines(path, string_key) if string_key else _text(path)
    else:
        raise ValueError(f"its name ends in none of {', '.join(JSON + TABLES + ARROW + TEXT)}")


@contextmanager
def reading(source: Corpus | Path, place: str = "") -> Iterator[None]:
    try:
        yield
    except BitMTPError:
        raise
    except UnicodeDecodeError:
        raise BitMTPError(f"cannot read {source}: it is not UTF-8 text; save it as that, or as Parquet") from None
    except Exception as error:  # the readers and downloaders share no exception class
        raise BitMTPError(f"cannot read {source}{place}: {briefly(error.__cause__ or error)}") from error


def numbered(rows: Iterable[Record], indices: Iterable[int] | None = None) -> Numbered:
    """Numbers Arrow rows from 1, and removes their null fields."""
    return ((index + 1, _without_nulls(row)) for index, row in zip(indices or count(), rows, strict=False))


def _without_nulls(value: Any) -> Any:
    """Arrow pads each object with nulls for the keys that only other objects have."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _arrow_batches(path: Path) -> Iterator[pa.RecordBatch]:
    if suffix(path) == ".arrow":  # as `Dataset.save_to_disk` writes it
        with pa.ipc.open_stream(path) as stream:
            yield from stream
    else:
        with ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield from file.iter_batches(1024)


def _text(path: Path) -> Numbered:
    """Reads plain text in pieces that end at a line break, so that a large file is never fully in memory."""
    with open_text(path) as file:
        line = 1
        while piece := file.read(TEXT_PIECE) + file.readline(TEXT_PIECE):
            if piece.strip():
                yield line, {"text": piece.rstrip().lstrip("\n")}
            line += piece.count("\n")


def _lines(path: Path, key: str) -> Numbered:
    with open_text(path) as file:
        yield from ((number, {key: line.removesuffix("\n")}) for number, line in enumerate(file, 1) if line.strip())


def _table(path: Path, known_columns: Collection[str]) -> Numbered:
    csv.field_size_limit(sys.maxsize)
    with open_text(path) as file:
        head = list(islice(file, HEADER_SEARCH_LINES))
        skipped, separator = _find_header(head, known_columns)
        if any(title.startswith("```") for title in head[:skipped]):
            raise ValueError("it is wrapped in a Markdown code fence; delete the lines with ```")
        reader = csv.reader(
            chain(head[skipped:], file),
            delimiter=separator,
            quoting=csv.QUOTE_NONE if separator == "\t" and _quotes_are_text(path, skipped) else csv.QUOTE_MINIMAL,
            skipinitialspace=f"{separator} " in "".join(head[skipped : skipped + 1]),
            strict=True,
        )
        line = skipped + 1
        try:
            header = next(reader, [])
            names = [name if name.strip() else f"column {number}" for number, name in enumerate(header, 1)]
            if repeated := {name for name in names if names.count(name) > 1}:
                raise csv.Error(f"it names the column {min(repeated)!r} twice")
            line = skipped + reader.line_num + 1
            for cells in reader:
                if any(map(str.strip, cells)) and cells != header:  # concatenated files repeat their header
                    if len(cells) < len(names) or any(cells[len(names) :]):  # an unquoted comma cuts a reply short
                        raise csv.Error(f"it has {len(cells)} cells, and the header has {len(names)}")
                    yield line, {name: cell for name, cell in zip(names, cells, strict=False) if cell}
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            raise ValueError(f"line {line} is not CSV ({error})") from None


def _find_header(head: list[str], known_columns: Collection[str]) -> tuple[int, str]:
    """The index of the first line that names the most known columns, and its separator."""

    def rank(candidate: tuple[int, str]) -> tuple[int, ...]:
        index, separator = candidate
        cells = head[index].split(separator)
        known, in_a_cell = _count_known(cells, known_columns), sum(line.count('"') for line in head[:index]) % 2
        return known > 0, not in_a_cell, known, -index, len(cells)

    filled = [index for index, line in enumerate(head) if not re.fullmatch(rf'"?sep=.*\s*|[\s"{SEPARATORS}]*', line)]
    return max(product(filled, NO_SEPARATOR + SEPARATORS), key=rank, default=(len(head), NO_SEPARATOR))


def _count_known(cells: list[str], known_columns: Collection[str]) -> int:
    return len(
        {cell.strip().removeprefix('"').removesuffix('"').strip().lower() for cell in cells}.intersection(known_columns)
    )


def _quotes_are_text(path: Path, skipped: int) -> bool:
    """TSV has two dialects: spreadsheets and pandas quote cells as in CSV, and other tools never quote.

    Quotes are text if every line is a complete row, and some quote appears where CSV quoting would not put one.
    """
    with open_text(path) as file:
        header, stray, in_quotes = next(islice(file, skipped, None), ""), False, False
        for line in filter(str.strip, file):
            if line.count("\t") != header.count("\t") or (in_quotes and line.startswith("\t")):  # indented code
                return False
            if '"' in line:
                in_quotes ^= line.count('"') % 2 == 1
                stray = stray or not all(map(_is_csv_cell, line.rstrip("\n").split("\t")))
    return stray and '"' not in header


def _is_csv_cell(cell: str) -> bool:
    """Whether the cell has no quotes, or is quoted as a spreadsheet would quote it."""
    inner = cell[1:-1]
    is_quoted = cell == '"' + inner.replace('""', '"').replace('"', '""') + '"'
    return '"' not in cell or (is_quoted and (not inner or any(mark in inner for mark in '",;')))
