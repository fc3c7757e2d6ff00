"""An example as the model will see it."""

import re
from itertools import groupby

from bitmtp.data.cache import Examples
from bitmtp.models.chat import Chat

OPEN, CLOSE = "⟦", "⟧"
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a terminal would obey them


def marked(examples: Examples, index: int, chat: Chat) -> str:
    """The example's text, with brackets around the supervised tokens."""
    example = examples.table[index]
    pieces: list[str] = []
    for supervised, run in groupby(zip(example["ids"], example["in_reply"], strict=True), lambda pair: pair[1]):
        text = chat.decode([int(id_) for id_, _ in run], continuing=bool(pieces), special=True)
        pieces.append(f"{OPEN}{text}{CLOSE}" if supervised else text)
    return CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], "".join(pieces))
