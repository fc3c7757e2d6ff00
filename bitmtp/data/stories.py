"""The embedded task: generated word problems with worked solutions."""

import random
import zlib
from typing import Literal, NamedTuple

NAMES = ("Ada", "Ben", "Cleo", "Dev", "Eli", "Fay", "Gus", "Hana", "Ivo", "Jun", "Kai", "Lena")
THINGS = ("apples", "books", "coins", "kites", "pens", "plums", "shells", "stamps")
SIZES = {"train": 12_000, "test": 100}


class Story(NamedTuple):
    question: str
    solution: str
    answer: int


def stories(split: Literal["train", "test"]) -> list[Story]:
    """Distinct problems. A hash of the question decides its split, so no test prompt is ever trained on."""
    rng = random.Random(split)
    found: dict[str, Story] = {}
    while len(found) < SIZES[split]:
        tell, (name, friend) = rng.choice((_gain_then_loss, _together, _boxes)), rng.sample(NAMES, 2)
        story = tell(rng, name, friend, rng.choice(THINGS))
        if (zlib.crc32(story.question.encode()) % 10 == 0) == (split == "test"):
            found[story.question] = story
    return list(found.values())


def _gain_then_loss(rng: random.Random, name: str, friend: str, things: str) -> Story:
    start, found = rng.randint(2, 9), rng.randint(2, 9)
    given = rng.randint(2, min(9, start + found))
    total, left = start + found, start + found - given
    return Story(
        f"{name} has {start} {things}, finds {found} more and gives {given} to {friend}. How many are left?",
        f"After finding more, {name} has {start} + {found} = {total} {things}. "
        f"After the gift, there are {total} - {given} = {left} left. The answer is {left}.",
        left,
    )


def _together(rng: random.Random, name: str, friend: str, things: str) -> Story:
    first, second = rng.randint(2, 9), rng.randint(2, 9)
    total = first + second
    return Story(
        f"{name} has {first} {things} and {friend} has {second}. How many do they have together?",
        f"We add the {things} of both. Together they have {first} + {second} = {total}. The answer is {total}.",
        total,
    )


def _boxes(rng: random.Random, name: str, friend: str, things: str) -> Story:
    boxes, each = rng.randint(2, 6), rng.randint(2, 6)
    total = boxes * each
    return Story(
        f"{name} packs {boxes} boxes for {friend}, with {each} {things} in each. How many is that?",
        f"Every box holds the same number of {things}, so there are {boxes} x {each} = {total}. The answer is {total}.",
        total,
    )
