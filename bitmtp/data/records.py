"""Reading conversations into a `datasets.Dataset`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from datasets import Dataset, load_dataset

from bitmtp.data.settings import EMBEDDED, DataSettings
from bitmtp.data.stories import stories
from bitmtp.errors import BitMTPError, one_line
from bitmtp.files import open_text
from bitmtp.models.chat import Message
from bitmtp.models.source import looks_like_hub_id

Record = dict[str, Any]
SUFFIXES = (".json", ".jsonl", ".gz", ".parquet")
ROLES = ("system", "developer", "user", "assistant", "tool", "function")
AS_TEXT = "record_as_json"  # the one column of a JSON file's data set
# Columns that hold a single exchange. Alpaca's `input` joins its instruction.
EXCHANGES = (
    ("question", "answer"),
    ("problem", "solution"),
    ("prompt", "completion"),
    ("query", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
)


def load_records(settings: DataSettings) -> Dataset:
    path = settings.path or EMBEDDED
    if path == EMBEDDED:
        return Dataset.from_list([{"question": s.question, "answer": s.solution} for s in stories("train")])
    file = Path(path).expanduser()
    if not file.is_file() and (file.suffix in SUFFIXES or not looks_like_hub_id(path)):
        raise BitMTPError(f"data path {path} is not a file")
    try:
        if not file.is_file():
            records = load_dataset(path, settings.name, split=settings.split)
        elif file.suffix == ".parquet":
            records = Dataset.from_parquet(str(file))
        else:
            version = file.stat().st_ctime_ns, file.stat().st_size
            records = Dataset.from_generator(_json_records, gen_kwargs={"file": file.resolve(), "version": version})
        columns = sorted({key for record in records.take(min(len(records), 100)) for key in _fields(record)})
    except Exception as error:  # each format and transport has its own
        raise BitMTPError(
            f"cannot read {path}: {one_line(error.__cause__ or error)[:200]}. "
            "data.path takes a JSON, JSONL or Parquet file, or a Hub id"
        ) from error
    if "messages" not in columns and not any(set(columns) >= set(pair) for pair in EXCHANGES):
        known = ", ".join("/".join(pair) for pair in EXCHANGES)
        raise BitMTPError(f"{path} has the columns {columns}; expected messages, or {known}")
    return records


def conversation(record: Record) -> list[Message]:
    """A record's chat messages; none if any lacks text or a known role."""
    fields = _fields(record)
    messages = fields.get("messages")
    for asked, answered in EXCHANGES:
        if messages is None and asked in fields and answered in fields:
            prompt = _text(fields[asked])
            if prompt is not None and fields.get("input"):
                prompt += f"\n\n{fields['input']}"
            messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": _text(fields[answered])}]
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        return []
    # Arrow gives every message the keys of all others, with nulls.
    messages = [{key: value for key, value in message.items() if value is not None} for message in messages]
    for message in messages:
        message["role"] = str(message.get("role")).strip().lower()
        if message["role"] not in ROLES or not isinstance(message.get("content"), str):
            return []
    return messages


def _json_records(file: Path, version: object) -> Iterator[dict[str, str]]:
    """Records stay JSON text, since Arrow would rewrite strings that look like dates. `version` keys the cache."""
    with open_text(file) as lines:
        is_array = lines.read(4096).lstrip().startswith("[")
        lines.seek(0)
        texts = map(json.dumps, json.load(lines)) if is_array else lines
        records = 0
        for number, text in enumerate(texts, 1):
            if text.strip():
                _check_object(text, f"{'record' if is_array else 'line'} {number}")
                records += 1
                yield {AS_TEXT: text}
    if not records:
        raise BitMTPError("it has no records")


def _check_object(text: str, place: str) -> None:
    try:
        record = json.loads(text)
    except json.JSONDecodeError as error:
        raise BitMTPError(f"{place} is not JSON ({error.msg})") from None
    if not isinstance(record, dict):
        raise BitMTPError(f"{place} is not a JSON object")


def _fields(record: Record) -> Record:
    return json.loads(record[AS_TEXT]) if AS_TEXT in record else record


def _text(value: object) -> str | None:
    """An answer may well be saved as a number."""
    return str(value) if isinstance(value, str | int | float) else None
