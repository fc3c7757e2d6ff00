"""Turning a user's prompt into token ids that the model can take."""

import operator
from collections.abc import Callable, Sequence, Sized
from typing import Any

from bitmtp.errors import BitMTPError
from bitmtp.models.architecture import Architecture
from bitmtp.models.chat import Chat, Message

Prompt = str | Sequence[Message] | Sequence[int]
NOT_A_PROMPT = "a prompt is text, a list of chat messages or a list of token ids"


def encode_prompt(prompt: Prompt, architecture: Architecture, chat: Callable[[], Chat]) -> list[int]:
    """`chat` is called only for text, since an engine may have no tokenizer."""

    def refuse_hopeless(characters: int) -> None:
        """Spares tokenising a text that could not fit even in the longest tokens."""
        context = architecture.context
        if characters > context and characters > context * chat().longest_token:
            raise BitMTPError(f"the prompt has {characters} characters, too many for the model's context of {context}")

    given: Any = prompt
    if isinstance(prompt, str):
        refuse_hopeless(len(prompt))
        given = chat().encode(prompt)
    elif not isinstance(prompt, Sized):
        raise BitMTPError(NOT_A_PROMPT)
    elif len(prompt) and all(isinstance(message, dict) for message in prompt):
        refuse_hopeless(sum(len(str(message.get("content"))) for message in given))
        given = chat().encode_prompt(given)
    return checked_ids(given, architecture, room=1)


def checked_ids(token_ids: Sequence[int], architecture: Architecture, room: int = 0) -> list[int]:
    context, vocabulary = architecture.context, architecture.config.vocab_size
    if len(token_ids) + room > context:
        raise BitMTPError(f"the prompt has {len(token_ids)} tokens, too many for the model's context of {context}")
    try:
        ids = [operator.index(token) for token in token_ids]
    except TypeError:
        raise BitMTPError(NOT_A_PROMPT) from None
    if not ids:
        raise BitMTPError("the prompt is empty")
    if outside := [token for token in ids if not 0 <= token < vocabulary]:
        raise BitMTPError(f"token id {outside[0]} is outside the model's vocabulary of {vocabulary}")
    return ids
