"""Turning a user's prompt into token ids that the model can take."""

import operator
from collections.abc import Sequence, Sized
from typing import Any

from bitmtp.errors import BitMTPError
from bitmtp.models.architecture import Architecture
from bitmtp.models.chat import Chat
from bitmtp.models.messages import Message, Tool

Prompt = str | Sequence[Message] | Sequence[int]
NOT_A_PROMPT = "a prompt is text, a list of chat messages or a list of token ids"
TOKENS_AT_A_CUT = 128  # more than cutting a word in two can add


def encode_prompt(
    prompt: Prompt,
    architecture: Architecture,
    chat: Chat | None,
    tools: Sequence[Tool] | None = None,
    thinking: bool | None = None,
) -> list[int]:
    """`thinking` overrides the model's setting."""
    if not isinstance(prompt, Sized):
        raise BitMTPError(NOT_A_PROMPT)
    if not isinstance(thinking, bool | None):
        raise BitMTPError(f"thinking must be True, False or None, not {thinking!r}")
    given: Any = prompt
    is_chat = len(prompt) > 0 and all(isinstance(message, dict) for message in prompt)
    if not is_chat and (tools or thinking is not None):
        raise BitMTPError("tools and thinking apply only to a prompt of chat messages")
    if is_chat or isinstance(prompt, str):
        if chat is None:
            raise BitMTPError("this engine has no tokenizer, so prompts must be token ids")
        given = _tokenise(chat.render(given, tools, thinking) if is_chat else given, chat, architecture.context)
    return checked_ids(given, architecture, room=1)


def _tokenise(text: str, chat: Chat, context: int) -> list[int]:
    """A very long text is refused on its beginning alone: tokenising holds the GIL, and so stalls other requests."""
    length = 6 * context  # characters; more than most texts that fit have
    while length < len(text):
        if len(chat.encode(text[:length])) > context + TOKENS_AT_A_CUT:
            raise BitMTPError(f"the prompt has {len(text)} characters, too many for the model's context of {context}")
        length *= 2
    return chat.encode(text)


def checked_ids(token_ids: Sequence[int], architecture: Architecture, room: int = 0) -> list[int]:
    context, vocabulary = architecture.context, architecture.config.vocab_size
    if len(token_ids) + room > context:
        raise BitMTPError(f"the prompt has {len(token_ids)} tokens, too many for the model's context of {context}")
    try:
        ids = list(map(operator.index, token_ids))
    except TypeError:
        raise BitMTPError(NOT_A_PROMPT) from None
    if not ids:
        raise BitMTPError("the prompt is empty")
    if min(ids) < 0 or max(ids) >= vocabulary:
        outside = next(token for token in ids if not 0 <= token < vocabulary)
        raise BitMTPError(f"token id {outside} is outside the model's vocabulary of {vocabulary}")
    return ids
