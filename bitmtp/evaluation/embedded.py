"""Scoring the embedded word problems."""

from functools import partial
from pathlib import Path

from bitmtp.data.stories import stories
from bitmtp.evaluation.numbers import last_number
from bitmtp.evaluation.task import Item, Task


class EmbeddedTask(Task):
    def items(self, limit: int | None, data_dir: Path | None) -> list[Item]:
        return [
            Item([{"role": "user", "content": story.question}], story.solution, [], partial(_score, story.answer))
            for story in stories("test")[:limit]
        ]


def _score(answer: int, reply: str) -> float:
    """The reply's last number is its answer."""
    return float(last_number(reply) == answer)
