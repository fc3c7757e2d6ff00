"""From a record, in any of the usual layouts, to a conversation or a document."""

import ast
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from string import ascii_uppercase
from typing import Any

from bitmtp.data.formats import Record
from bitmtp.data.settings import Columns
from bitmtp.models.messages import (
    END_THINK,
    KNOWN_KEYS,
    Conversation,
    Message,
    Unusable,
    from_json,
    read_conversation,
    read_role,
    read_text,
    split_reasoning,
)

CHATS = ("messages", "conversations", "conversation")
EXCHANGES = (
    ("question", "answer"),
    ("problem", "solution"),
    ("prompt", "completion"),
    ("query", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "response"),
    ("input", "output"),
    ("question", "response"),
)
PASSAGES = ("input", "context", "passage")  # they join the prompt
CHOICES = ("choices", "options")
SYSTEMS = ("system", "system_prompt")
TOOLS = ("tools", "functions")
VERDICTS = ("label", "kto_tag", "correct", "is_correct", "weight")  # on a record's replies
TURN_VERDICTS = {"weight", "train", "label"}  # on one of them
MEDIA = ("image", "images", "audio", "audios", "video", "videos")
GOOD, BAD = ("true", "1", "1.0", "yes", "good"), ("false", "0", "0.0", "-1", "no", "bad")
MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*(["'])(role|content|from)\1\s*:""")
PLACEHOLDER = {"role": "assistant", "content": "?"}


def layout_columns(columns: Columns) -> set[str]:
    """The names by which a layout is recognised."""
    named = columns.model_dump(exclude={"ignore"}).values()
    return {plain(name) for name in (*CHATS, *chain(*EXCHANGES), "text", *named) if name}


def plain(name: object) -> str:
    return str(name).strip().lower()


class RecordReader:
    """Reads one record, and keeps track of the columns that it has not used."""

    def __init__(self, record: Record, columns: Columns) -> None:
        self.columns, ignored = columns, set(map(plain, columns.ignore))
        self.unused = {key: value for key, value in record.items() if not _empty(value) and plain(key) not in ignored}
        self._keys = {plain(key): key for key, value in record.items() if value is not None}
        # `answer` wins over `Answer`, unless the user names that.
        named = columns.messages, columns.prompt, columns.reply, columns.text, columns.system
        self._keys |= {plain(key): key for key in (*self._keys, *named) if key and record.get(key) is not None}
        self.joined = False  # whether a passage or choices became part of the prompt

    def read(self, only_prompts: bool = False) -> Conversation | str:
        """With `only_prompts`, a record that ends without a reply gains one, to be written anew."""
        turns = self._turns(only_prompts)
        if isinstance(turns, str):
            return turns
        self._refuse_media()
        for name in self._filled(VERDICTS):
            if (verdict := plain(self._peek(name))) in BAD and not only_prompts:
                raise Unusable(f"whose {name} marks the reply as bad (if it means something else: data.columns.ignore)")
            if verdict in GOOD + BAD:
                self._take(name)
        if only_prompts and turns and read_role(turns[-1]) != "assistant":
            turns = [*turns, PLACEHOLDER]
        messages, _ = conversation = self._conversation(turns)
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and (index == 0 or _is_only_context(message)):
                message["weight"] = 0
            for key in sorted(message.keys() - KNOWN_KEYS - TURN_VERDICTS):
                self.unused[f"{key} (in messages)"] = message[key]
        if not any(message["role"] == "assistant" and message.get("weight") != 0 for message in messages):
            raise Unusable("without a reply")
        return conversation

    def read_prompt(self) -> Conversation:
        """What the record asks: its turns, less a last reply. A document is a user's message."""
        turns = self._turns(only_prompts=True)
        self._refuse_media()
        if isinstance(turns, str):
            turns = [{"role": "user", "content": turns}]
        messages, _ = conversation = self._conversation(turns)
        if messages and messages[-1]["role"] == "assistant":
            messages.pop()
        if not any(message["role"] == "user" for message in messages):
            raise Unusable("without a user's message")
        return conversation

    def _refuse_media(self) -> None:
        if media := self._filled(MEDIA):
            raise Unusable(f"with pictures or sound under {media[0]}")

    def _conversation(self, turns: list[Any]) -> Conversation:
        """With the record's tools and system prompt."""
        messages, _ = conversation = read_conversation(turns, self._take(*TOOLS))
        if not any(message["role"] == "system" for message in messages):
            system = read_text(self._take(*([plain(self.columns.system)] if self.columns.system else SYSTEMS)))
            messages[:0] = [{"role": "system", "content": system}] if system else []
        return conversation

    def _turns(self, only_prompts: bool) -> list[Any] | str:
        """Or a document."""
        columns = self.columns
        chats: tuple[str, ...] = CHATS
        exchanges: tuple[tuple[str, str], ...] = EXCHANGES
        texts: tuple[str, ...] = ("text",)
        if columns.messages or columns.prompt or columns.text:
            chats, texts = ((plain(name),) if name else () for name in (columns.messages, columns.text))
            exchanges = ((plain(columns.prompt), plain(columns.reply)),) if columns.prompt and columns.reply else ()
        for name in self._filled(chats):
            if isinstance(turns := _parsed(self._peek(name)), list):
                self._take(name)
                return turns
        begun = [(asked, answered) for asked, answered in exchanges if asked in self._keys]
        whole = [(asked, answered) for asked, answered in begun if self._filled([answered])]
        if whole or (begun and only_prompts):
            return self._exchange(*(whole or begun)[0])
        if any(answered in self._keys for _, answered in begun):
            raise Unusable("without a reply")
        # Beside half of an exchange, `text` is no document.
        if self._filled(texts) and not self._filled(chain(chats, *exchanges)):
            return read_text(self._take(*texts))
        if broken := self._filled(chats):
            raise Unusable(f"whose {broken[0]} is not a list of messages")
        known = ", ".join([*chats, *map("/".join, exchanges), *texts])
        raise Unusable(f"with nothing under {known} (data.columns names others)")

    def _exchange(self, asked: str, answered: str) -> list[Any]:
        """Either side may itself be a list of messages."""
        prompt, reply = self._take(asked), self._take(answered)
        if turns := _as_messages(prompt):
            turns = [turn | {"weight": 0} for turn in turns]
        else:
            extras = self._filled(PASSAGES)
            parts = [read_text(prompt), *(_paragraphs(self._take(name)) for name in extras)]
            for name in self._filled(CHOICES):
                extras.append(name)
                parts.append(_listed(_parsed(self._take(name)), reply))
            self.joined = any(name != "input" for name in extras)
            question = {"role": "user", "content": "\n\n".join(filter(str.strip, parts))}
            turns = [*_earlier_turns(self._take("history")), question]
        return turns if reply is None else turns + (_as_messages(reply) or [{"role": "assistant", "content": reply}])

    def _filled(self, names: Iterable[str]) -> list[str]:
        """Those of these columns that hold something, and are still unused."""
        return [name for name in names if name in self._keys and self._keys[name] in self.unused]

    def _peek(self, name: str) -> Any:
        return self.unused[self._keys[name]]

    def _take(self, *names: str) -> Any:
        filled = self._filled(names)
        return self.unused.pop(self._keys[filled[0]]) if filled else None


def _is_only_context(reply: Message) -> bool:
    """One that is marked so, or that would teach silence."""
    content = reply["content"]
    answer = split_reasoning(content)[1] if END_THINK in content else content
    is_silent = not answer.strip() and "tool_calls" not in reply
    return is_silent or any(plain(reply[key]) in BAD for key in reply.keys() & TURN_VERDICTS)


def _earlier_turns(history: Any) -> list[Any]:
    """Alpaca's pairs of a prompt and a reply, or messages."""
    if turns := _as_messages(history):
        return turns
    pairs = _parsed(history) or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise Unusable("with a history that is neither messages nor pairs of a prompt and a reply")
    return [{"role": r, "content": text} for pair in pairs for r, text in zip(("user", "assistant"), pair, strict=True)]


def _paragraphs(passages: Any) -> str:
    return "\n\n".join(map(read_text, passages)) if isinstance(passages, list) else read_text(passages)


def _listed(choices: Any, answer: Any) -> str:
    """A line for each choice. Text, such as "A) one B) two", stays as it is."""
    if isinstance(choices, list) and len(choices) <= len(ascii_uppercase):
        choices = dict(zip(ascii_uppercase, choices, strict=False))
    elif isinstance(choices, dict) and choices.keys() == {"label", "text"}:  # ARC's way
        choices = dict(zip(choices["label"], choices["text"], strict=False))
    if not isinstance(choices, dict):
        return read_text(choices)
    number = plain(answer).removesuffix(".0")
    if number not in choices and number in map(str, range(len(choices) + 1)):
        raise Unusable(
            "whose answer is a number that may count the choices from 0 or from 1 (give a letter or the text)"
        )
    return "\n".join(f"{label}. {read_text(text)}" for label, text in choices.items())


def _as_messages(value: Any) -> list[Any] | None:
    if isinstance(value, str):
        if not MESSAGES_AS_TEXT.match(value):
            return None
        if isinstance(value := _parsed(value), str):
            raise Unusable("with messages that are neither JSON nor a Python literal")
    is_list = isinstance(value, list) and all(isinstance(v, dict) and ("role" in v or "from" in v) for v in value)
    return value if is_list else None


def _parsed(cell: Any) -> Any:
    """A table holds a list as JSON or, if pandas saved it, as Python."""
    value = from_json(cell)
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(value.strip())
    return value


def _empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value != value or value in ([], {})  # NaN is how pandas writes nothing
