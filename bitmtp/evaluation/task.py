"""What a task is. To add one, subclass `Task` and name the class in a file under configs/task/."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pydantic import ImportString, PositiveInt, TypeAdapter

from bitmtp.models.chat import Message
from bitmtp.schema import Schema


class Item(NamedTuple):
    prompt: list[Message] | str
    reference: str
    stop: list[str]
    score: Callable[[str], float]  # of a reply, from 0 to 1


class Task(Schema, ABC):
    """A task's fields are its protocol, and are recorded with its results."""

    name: str
    max_new_tokens: PositiveInt

    @abstractmethod
    def items(self, limit: int | None, data_dir: Path | None) -> list[Item]: ...


def build_task(config: dict[str, object]) -> Task:
    kind: type[Task] = TypeAdapter(ImportString).validate_python(config["kind"])
    return kind.model_validate({key: value for key, value in config.items() if key != "kind"})
