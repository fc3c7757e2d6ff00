"""The records of a file, one at a time, each with the line on which it starts."""

import csv
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from bitmtp.files import json_lines, open_text

Record = dict[str, Any]
Numbered = Iterator[tuple[int, Record]]
BLOCK = 1 << 20  # characters read at a time
LARGEST_RECORD = 64 * BLOCK  # in a JSON array; an unfinished one is not followed further
SPACE = re.compile(r"\s*")


def read_text_file(path: Path) -> Numbered:
    with open_text(path) as file:
        if path.name.lower().removesuffix(".gz").endswith((".csv", ".tsv")):
            yield from _table(file)
        else:
            is_array = file.read(BLOCK).lstrip().startswith("[")
            file.seek(0)
            yield from _JsonArray(file) if is_array else json_lines(file)


def _table(file: IO[str]) -> Numbered:
    csv.field_size_limit(sys.maxsize)
    header = next((line for line in file if line.strip()), "")
    file.seek(0)
    delimiter = max(",;\t", key=header.count)
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=f"{delimiter} " in header, strict=True)
    names: list[str] = []
    line = 1
    try:
        for cells in reader:
            if not any(map(str.strip, cells)):
                pass
            elif not names:
                names = cells
                if repeated := {name for name in names if name.strip() and names.count(name) > 1}:
                    raise csv.Error(f"it names the column {min(repeated)!r} twice")
            elif len(cells) != len(names):  # an unquoted comma would silently cut a reply short
                raise csv.Error(f"it has {len(cells)} cells, and the header has {len(names)}")
            else:
                yield line, {name: cell for name, cell in zip(names, cells, strict=True) if cell}
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line} is not CSV ({error})") from None


class _JsonArray:
    """`json.load` would hold the whole file in memory, and could not say where a record stands."""

    def __init__(self, file: IO[str]) -> None:
        self.file, self.text, self.at, self.line = file, "", 0, 1

    def __iter__(self) -> Numbered:
        self._take("[")
        while self._peek() != "]":
            yield self.line, self._object()
            if self._peek() != "]":
                self._take(",")
        self._take("]")
        if self._peek():
            raise ValueError(f"line {self.line} is not JSON (text after the array)")

    def _object(self) -> Record:
        if self._peek() != "{":
            raise ValueError(f"line {self.line} is not a JSON object")
        while True:
            try:
                record, end = json.JSONDecoder().raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                line = self.line + self.text.count("\n", self.at, error.pos)
                if len(self.text) > LARGEST_RECORD or not self._read_more():
                    raise ValueError(f"line {line} is not JSON ({error.msg})") from None
            else:
                self._move_to(end)
                return record

    def _take(self, mark: str) -> None:
        if self._peek() != mark:
            raise ValueError(f"line {self.line} is not JSON (expected {mark!r})")
        self.at += 1

    def _peek(self) -> str:
        """The next character that is not a space; nothing at the end of the file."""
        while True:
            self._move_to(SPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def _move_to(self, place: int) -> None:
        self.line += self.text.count("\n", self.at, place)
        self.at = place

    def _read_more(self) -> bool:
        more = self.file.read(max(BLOCK, len(self.text) - self.at))
        self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)
