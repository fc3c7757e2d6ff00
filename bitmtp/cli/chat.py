"""Streaming replies to a terminal, and chatting on one."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from bitmtp.cli.command import note
from bitmtp.errors import BitMTPError, one_line
from bitmtp.models.messages import Message, split_reasoning
from bitmtp.text import escape_terminal

if TYPE_CHECKING:
    from bitmtp.engine.engine import Stream

NEW, EXIT = "/new", "/exit"


def show_reply(stream: "Stream", exact: bool) -> None:
    """Unless the text must be `exact`, its control characters are spelt out."""
    try:
        for piece in stream:
            print(piece if exact else escape_terminal(piece), end="", flush=True)
    finally:
        print(flush=True)
    done = stream.generation
    note(
        f"{done.decoded} tokens in {done.passes} passes, {done.decoded / done.decode_seconds:,.0f} tok/s, "
        f"finished by {done.finish_reason}" + ("" if done.seed is None else f", seed {done.seed}")
    )


def chat(start_reply: Callable[..., "Stream"], opening: list[Message], max_new_tokens: int) -> None:
    """Until Ctrl-D. `opening` holds the system prompt, if there is one."""
    import readline  # gives `input` line editing and a history

    readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines then make one message
    # This checks the settings and compiles the kernels. Numba's compiler would swallow a Ctrl-C in the first reply.
    list(start_reply([*opening, {"role": "user", "content": "?"}], max_new_tokens=2))
    note(f"Ctrl-C stops a reply, {NEW} starts afresh, and Ctrl-D leaves.")
    history = list(opening)
    while True:
        try:
            text = input("\n> ")
            if text.strip() == EXIT:
                return
            if text.strip() == NEW:
                history = list(opening)
                note("This is a new chat.")
            elif text.strip():
                history += _exchange(start_reply, history, text, max_new_tokens)
        except EOFError:
            return print()
        except KeyboardInterrupt:  # drops what was typed
            print()
        except (BitMTPError, UnicodeDecodeError) as error:
            advice = f" {NEW} starts afresh." if history != opening else ""
            note(f"Not sent: {one_line(error)}.{advice}")


def _exchange(
    start_reply: Callable[..., "Stream"], history: list[Message], text: str, max_new_tokens: int
) -> list[Message]:
    """The messages that the chat gains: none if the reply was stopped before its answer began."""
    question = {"role": "user", "content": text}
    stream = start_reply([*history, question])
    with suppress(KeyboardInterrupt):
        show_reply(stream, exact=False)
    reply = stream.generation
    if reply.finish_reason == "length" and reply.decoded < max_new_tokens:
        note(f"The model's context is full. {NEW} starts afresh.")
    _, answer = split_reasoning(reply.text if reply.finish_reason else "".join(reply.pieces), reply.starts_in_reasoning)
    return [question, {"role": "assistant", "content": answer}] if answer else []
