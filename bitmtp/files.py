"""Reading and writing that never leaves half a result or replaces someone else's."""

import gzip
import json
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

from bitmtp.errors import BitMTPError, one_line


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise BitMTPError(f"cannot read {path}: {one_line(error)}") from error
    if not isinstance(content, dict):
        raise BitMTPError(f"{path} does not hold a JSON object")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    with staged(path) as draft:
        draft.write_text(json.dumps(content, indent=2) + "\n")


def check_version(record: dict[str, Any], known: int, path: Path) -> None:
    if record.get("format_version") != known:
        raise BitMTPError(
            f"{path} has format version {record.get('format_version')}, and this BitMTP reads {known}: upgrade BitMTP"
        )


def require_unused(path: Path) -> None:
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise BitMTPError(f"{path} already holds other files; choose another out=")


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a path at which to build a file or folder; it becomes `target` only once it is whole."""
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as scratch:
        draft = Path(scratch, "new")
        yield draft
        if draft.is_dir() and target.is_dir():  # a rename cannot replace a folder that has files
            shutil.move(target, Path(scratch, "old"))
        draft.replace(target)


def open_text(path: Path) -> IO[str]:
    """A user's file, which may be gzipped and may start with a byte-order mark."""
    return (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig")


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    """The objects of a JSON Lines file."""
    records: list[dict[str, Any]] = []
    number = 0
    try:
        with open_text(path) as file:
            for number, line in enumerate(file, 1):  # noqa: B007
                if line.strip():
                    records.append(record := json.loads(line))
                    if not isinstance(record, dict):
                        raise ValueError("not a JSON object")
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise BitMTPError(f"cannot read {path} at line {max(number, 1)}: {one_line(error)}") from error
    return records
