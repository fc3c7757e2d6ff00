"""Reading and writing that never leaves half a result or replaces someone else's."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path
from tempfile import mkdtemp
from typing import IO, Any

import xxhash
from filelock import FileLock, Timeout

from bitmtp.errors import BitMTPError, one_line

LOCK = ".lock"
NO_ROOM = re.compile(
    "(?P<reason>No space left on device|Disk quota exceeded|Read-only file system|File too large)"
    "|Not enough free space|not enough space on the disk|requested and \\d+ written"
)
CODECS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}
BLOCK = 1 << 20  # characters read at a time
LARGEST_OBJECT = 64 * BLOCK  # an unfinished one is not followed further
BETWEEN_OBJECTS = re.compile(r"[\s,\ufeff]*")  # files that were joined each bring a byte-order mark


def user_path(text: str | Path) -> Path:
    """Expands ~, which a shell leaves alone in --out=~/x. `Path.expanduser` would raise on a name such as ~notes."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def job_order(path: Path) -> list[tuple[int, str]]:
    """A sort key that puts job 2 before job 10."""
    return [(len(part), part) for part in path.parts]


def folders_with(roots: Iterable[Path], *names: str) -> list[Path]:
    """Each folder at any depth that holds one of these files, once."""
    found: dict[Path, Path] = {}
    for root in roots:
        for folder in sorted((path.parent for name in names for path in root.rglob(name)), key=job_order):
            found.setdefault(folder.resolve(), folder)
    return list(found.values())


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise BitMTPError(f"cannot read {path}: {one_line(error)}") from error
    if not isinstance(content, dict):
        raise BitMTPError(f"{path} does not hold a JSON object")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    with durable(path) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")


def check_version(record: dict[str, Any], known: int, path: Path) -> None:
    if record.get("format_version") != known:
        raise BitMTPError(
            f"{path} has format version {record.get('format_version')}, and this BitMTP reads {known}: upgrade BitMTP"
        )


def differing_keys(stored: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    """Those of `wanted` that have another value in a record that was read from JSON."""
    return [key for key, value in json.loads(json.dumps(wanted)).items() if stored.get(key) != value]


def hash_files(paths: Iterable[Path]) -> str:
    digest = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)  # type: ignore[arg-type, return-value]
    return digest.hexdigest()


def require_unused(path: Path, record: str | None = None) -> None:
    """A job that was killed before its first `record` was whole has left only its lock, or a draft of that file."""
    leftovers = (LOCK, f".{record}.") if record else ()
    if path.exists() and (path.is_file() or any(not entry.name.startswith(leftovers) for entry in path.iterdir())):
        raise BitMTPError(f"{path} already holds other files; choose another out=")


def require_writable(path: Path) -> Path:
    """Returns the nearest folder that exists."""
    folder = next(folder for folder in (path.resolve(), *path.resolve().parents) if folder.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        cause = "is read-only" if folder.is_dir() else "is a file"
        raise BitMTPError(f"cannot write {path}, since {folder} {cause}; choose another out=")
    return folder


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a path at which to build a file or folder; it becomes `target` only once it is whole.

    What an earlier folder holds under other names stays in it.
    """
    # A link to a file is replaced, not followed: in a downloaded folder, it could lead to any file of the user's.
    target = target.resolve() if target.is_dir() else target.parent.resolve() / target.name
    in_place = os.path.ismount(target) or target == Path.cwd()  # such a folder cannot be swapped, only filled
    with _writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(mkdtemp(dir=target if in_place else target.parent, prefix=f".{target.name}."))
        try:
            yield (draft := scratch / "new")
            if in_place:
                for entry in list(draft.iterdir()):
                    entry.replace(target / entry.name)
                return
            if draft.is_dir() and target.is_dir():  # a rename cannot replace a folder that has files
                target.rename(scratch / "old")
            draft.replace(target)
        finally:
            _remove_scratch(scratch, target)


@contextmanager
def _writing(target: Path) -> Iterator[None]:
    """PyTorch, safetensors and NumPy each report a full disk in their own way, and none names the file."""
    try:
        yield
    except Exception as error:
        if cause := NO_ROOM.search(f"{error} {error.__context__}"):
            raise BitMTPError(f"cannot write {target}: {cause['reason'] or 'No space left on device'}") from error
        raise


@contextmanager
def durable(target: Path) -> Iterator[IO[bytes]]:
    """A staged file that is on the disk before it replaces the only other copy."""
    with staged(target) as draft, draft.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file)


def remove_drafts(target: Path) -> None:
    """What `staged` left when its process was killed."""
    for scratch in target.parent.glob(f".{target.name}.*"):
        if scratch.is_dir() and {entry.name for entry in scratch.iterdir()} <= {"new", "old"}:  # not a user's backup
            _remove_scratch(scratch, target)


def _remove_scratch(scratch: Path, target: Path) -> None:
    """Before deleting it, moves back into `target` whatever `staged` set aside and did not replace."""
    _move_back(scratch / "old", target)
    shutil.rmtree(scratch)


def _move_back(old: Path, target: Path) -> None:
    for entry in list(old.glob("*")):
        if not os.path.lexists(target / entry.name):
            target.mkdir(exist_ok=True)
            entry.rename(target / entry.name)
        elif entry.is_dir() and not entry.is_symlink():
            _move_back(entry, target / entry.name)


@contextmanager
def locked(folder: Path, output: Path | None = None) -> Iterator[None]:
    """Keeps a second process out of a job's folder. The refusal names its `output`, if that lies elsewhere."""
    try:
        lock = FileLock(folder / LOCK).acquire(blocking=False)
    except Timeout:
        raise BitMTPError(f"another process is working in {output or folder}") from None
    with lock:
        yield


def open_text(path: Path) -> IO[str]:
    """A user's file, which may be compressed and may start with a byte-order mark."""
    if codec := CODECS.get(path.suffix.lower()):
        import pyarrow  # slow to import

        return TextIOWrapper(pyarrow.input_stream(path, codec, buffer_size=BLOCK), "utf-8-sig")
    return path.open(encoding="utf-8-sig")


def json_objects(file: IO[str], string_key: str | None = None) -> Iterator[tuple[int, dict[str, Any]]]:
    """The objects in an array, or one after another as in JSON Lines, each with the line on which it starts.

    With `string_key`, a string counts as an object that holds it under that key.
    `json.load` would hold the whole file. ijson refuses the NaN that Python writes, and turns half an emoji into "?".
    """
    decode, text = json.JSONDecoder().raw_decode, file.read(BLOCK)
    array = re.match(r"\s*\[", text)
    counted, end, line = 0, array.end() if array else 0, 1
    while True:
        start = BETWEEN_OBJECTS.match(text, end).end()  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            record, end = decode(text, start)
        except json.JSONDecodeError as error:
            rest = text[start:]
            if len(rest) < LARGEST_OBJECT and (more := file.read(max(BLOCK, len(rest)))):
                text, counted, end = rest + more, 0, 0
                continue
            if rest.strip() == ("]" if array else ""):
                return
            if error.pos - start > LARGEST_OBJECT // 2:
                raise ValueError(f"line {line} starts a record of over {LARGEST_OBJECT >> 21}M characters") from None
            if array and rest.startswith("]"):
                raise ValueError(f"text follows the array that ends on line {line}; a record is an object") from None
            further = text.count("\n", start, error.pos)
            where = f", on line {line + further}" if further else ""
            found = text[error.pos : error.pos + 20].partition("\n")[0]
            raise ValueError(f"line {line} is not JSON ({error.msg}{where}: {found!r})") from None
        if string_key and isinstance(record, str):
            record = {string_key: record}
        if not isinstance(record, dict):
            raise ValueError(f"line {line} is not a JSON object")
        yield line, record


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    try:
        with open_text(path) as file:
            return [record for _, record in json_objects(file)]
    except (OSError, ValueError) as error:
        raise BitMTPError(f"cannot read {path}: {one_line(error)}") from error
