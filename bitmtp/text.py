"""Showing a user's or a model's text where some characters would act as commands."""

import re

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


def escape_terminal(text: str) -> str:
    return CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def escape_markdown(text: str) -> str:
    # Brackets make a link only before a parenthesis, and an underscore within a word is plain.
    return re.sub(r"([\\|`*<&$~]|\](?=\()|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))
