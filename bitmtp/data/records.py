"""Reading conversations through `datasets`."""

from pathlib import Path
from typing import Any

from datasets import Dataset, load_dataset

from bitmtp.data.settings import EMBEDDED, DataSettings
from bitmtp.data.stories import stories
from bitmtp.errors import BitMTPError, one_line
from bitmtp.models.chat import Message
from bitmtp.models.source import looks_like_hub_id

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
    if not file.is_file() and (file.suffix in (".json", ".jsonl", ".gz", ".parquet") or not looks_like_hub_id(path)):
        raise BitMTPError(f"data path {path} is not a file")
    try:
        if not file.is_file():
            records = load_dataset(path, settings.name, split=settings.split)
        else:  # unlike load_dataset, these leave the network alone
            records = (Dataset.from_parquet if file.suffix == ".parquet" else Dataset.from_json)(str(file))
    except Exception as error:  # each format and transport has its own
        raise BitMTPError(
            f"cannot read {path} ({one_line(error.__cause__ or error)[:200]}); "
            "data.path takes a JSON, JSONL or Parquet file, or a Hub id"
        ) from error
    columns = set(records.column_names)
    if "messages" not in columns and not any(columns >= set(pair) for pair in EXCHANGES):
        known = ", ".join("/".join(pair) for pair in EXCHANGES)
        raise BitMTPError(f"{path} has the columns {records.column_names}; expected messages, or {known}")
    return records


def conversation(record: dict[str, Any]) -> list[Message]:
    """A record's chat messages; none if they are incomplete."""
    if isinstance(record.get("messages"), list):
        # Arrow gives every message the keys of all others, with nulls.
        messages = [{k: v for k, v in m.items() if v is not None} for m in record["messages"] if isinstance(m, dict)]
        whole = len(messages) == len(record["messages"]) and all(
            "role" in message and isinstance(message.get("content"), str) for message in messages
        )
        return messages if whole else []
    for asked, answered in EXCHANGES:
        if record.get(asked) is not None and record.get(answered) is not None:
            prompt = f"{record[asked]}\n\n{record['input']}" if record.get("input") else str(record[asked])
            return [
                {"role": "user", "content": prompt},
                {"role": "assistant", "content": str(record[answered])},
            ]
    return []
