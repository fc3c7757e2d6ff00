"""Reading and writing that never leaves half a result or replaces someone else's."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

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
