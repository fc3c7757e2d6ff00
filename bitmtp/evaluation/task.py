"""The `Task` interface. To add a task, subclass it and name the class in a file under configs/task/."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from pydantic import Field, PositiveInt

from bitmtp.engine.sampling import GREEDY, Sampling
from bitmtp.errors import BitMTPError
from bitmtp.files import read_jsonl
from bitmtp.models.messages import END_THINK, split_reasoning
from bitmtp.schema import Schema, named_class

Sample = dict[str, Any]  # a line of samples.jsonl


class Item(NamedTuple):
    prompt: list[dict[str, Any]] | str  # chat messages, or text to continue
    reference: str
    stop: list[str]
    score: Callable[[str], float] | None = None  # scores a reply from 0 to 1; or override `Task.score`
    document: Any = None  # the data set's record for this item
    source: Any = None  # whatever else `Task.score` needs
    # To ask for likelihoods in place of a reply: (context, continuation) pairs, or whole texts as (text,).
    likelihoods: Sequence[tuple[str, ...]] = ()
    max_new_tokens: int = 256  # used unless the task sets its own limit
    sampling: Sampling = GREEDY  # used unless the user sets a temperature
    repeat: int = 0  # numbers the items of a task that asks about one document several times


class Scores(NamedTuple):
    score: float  # from 0 to 100, if `percent`
    of_items: list[dict[str, Any]]  # the fields to add to each sample, including its `score`
    metrics: dict[str, Any]  # anything else that the scorer gives
    percent: bool = True
    lenient_score: float | None = None  # a second score, if the official scoring rejects some right answers


class Task(Schema, ABC):
    """A task's fields are its protocol, and are recorded with its results."""

    name: str
    max_new_tokens: PositiveInt | None
    # Two quirks of the BitMTP authors' harness, for comparing with their figures.
    cut_prompts_to: int | None = Field(default=None, ge=2)  # truncates prompts, keeping the first token and the end
    late_stop: bool = False  # generates past stop strings, and cuts the text afterwards

    @abstractmethod
    def items(self, limit: int | None, data_dir: Path | None) -> list[Item]: ...

    @property
    def file_names(self) -> list[str]:
        """The files that the task reads from `data_dir`."""
        return []

    def resolved(self, items: list[Item]) -> dict[str, Any]:
        """The values that were used for the task's null fields."""
        caps = (self.max_new_tokens or item.max_new_tokens for item in items if not item.likelihoods)
        return {"max_new_tokens": one_or_all(caps)}

    def check_scorer(self) -> None:
        """Raises, before anything is generated, if scoring will not be possible."""

    def score(self, items: list[Item], samples: list[Sample]) -> Scores:
        scores = [item.score(answer_of(sample)) for item, sample in zip(items, samples, strict=True) if item.score]
        return Scores(100 * fmean(scores), [{"score": score} for score in scores], {})


def answer_of(sample: Sample) -> str:
    """The text that a task scores: the reply without its reasoning."""
    text = sample["text"]
    # A lone closing tag ends reasoning too: some models write one unasked, and older samples lack the field.
    opened = sample.get("starts_in_reasoning") or END_THINK in text
    return split_reasoning(text, opened)[1]


def one_or_all(values: Iterable[Any]) -> Any:
    """The single shared value, or a list of the distinct values if the tasks of a group differ."""
    distinct = list(dict.fromkeys(values))
    return distinct if len(distinct) > 1 else next(iter(distinct), None)


def build_task(config: dict[str, Any]) -> Task:
    kind = named_class("task.kind", config["kind"], Task)  # type: ignore[type-abstract]
    return kind.model_validate({key: value for key, value in config.items() if key != "kind"})


def hash_items(items: list[Item]) -> str:
    """Hashes the items' content, so that compression and line endings do not matter."""
    digest = hashlib.sha256()
    for item in items:
        content = [item.prompt, item.reference, item.stop, item.likelihoods, item.document]
        digest.update(json.dumps(content, sort_keys=True, default=str).encode())
    return digest.hexdigest()


def local_file(data_dir: Path, name: str) -> Path:
    for path in (data_dir / f"{name}.gz", data_dir / name):
        if path.expanduser().is_file():
            return path.expanduser()
    raise BitMTPError(f"data_dir {data_dir} has neither {name}.gz nor {name}")


def read_records(path: Path, required: Iterable[str] = ()) -> list[dict[str, Any]]:
    """Reads a task's file. Each record must have the `required` fields, and any field that most records have."""
    records = read_jsonl(path)
    if not records:
        raise BitMTPError(f"{path} holds no records")
    filled = Counter(key for record in records for key, value in record.items() if value is not None)
    needed = {*required, *(key for key, count in filled.items() if 2 * count > len(records))}
    for number, record in enumerate(records, 1):
        if missing := sorted(key for key in needed if record.get(key) is None):
            raise BitMTPError(f"record {number} of {path} lacks {', '.join(missing)}")
    return records
