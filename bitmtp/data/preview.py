"""Showing a tokenised example as text, for dry runs."""

from itertools import groupby

from bitmtp.data.cache import Examples
from bitmtp.models.chat import Chat
from bitmtp.text import escape_terminal

OPEN, CLOSE = "⟦", "⟧"


def marked(examples: Examples, index: int, chat: Chat) -> str:
    """The example's text, with brackets around the supervised tokens."""
    example = examples.table[index]
    pieces: list[str] = []
    for supervised, run in groupby(zip(example["ids"], example["in_reply"], strict=True), lambda pair: pair[1]):
        text = chat.decode([int(id_) for id_, _ in run], continuing=bool(pieces), special=True)
        pieces.append(f"{OPEN}{text}{CLOSE}" if supervised else text)
    return escape_terminal("".join(pieces))
