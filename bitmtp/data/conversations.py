"""Converting a record, in any of the common column layouts, to a conversation or a plain-text document."""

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
PAIRS = (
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
PASSAGES = ("input", "context", "passage")  # appended to the prompt
CHOICES = ("choices", "options")
SYSTEMS = ("system", "system_prompt")
TOOLS = ("tools", "functions")
LABELS = ("label", "kto_tag", "correct", "is_correct", "weight")  # columns that mark a record's replies as good or bad
TURN_LABELS = {"weight", "train", "label"}  # message keys that do so for one reply
MEDIA = ("image", "images", "audio", "audios", "video", "videos")
GOOD, BAD = ("true", "1", "1.0", "yes", "good"), ("false", "0", "0.0", "-1", "no", "bad")
MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*(["'])(role|content|from)\1\s*:""")
PLACEHOLDER = {"role": "assistant", "content": "?"}  # stands in for a reply that the model will generate


def layout_columns(columns: Columns) -> set[str]:
    """The column names by which a layout is recognised."""
    named = columns.model_dump(exclude={"ignore"}).values()
    return {normalize(name) for name in (*CHATS, *chain(*PAIRS), "text", *named) if name}


def normalize(value: object) -> str:
    """A column name or label, for comparison."""
    return str(value).strip().lower()


class RecordReader:
    """Reads one record, and keeps track of the columns that it has not used."""

    def __init__(self, record: Record, columns: Columns) -> None:
        self.columns, ignored = columns, set(map(normalize, columns.ignore))
        self.unused = {
            key: value for key, value in record.items() if not _empty(value) and normalize(key) not in ignored
        }
        self._keys = {normalize(key): key for key, value in record.items() if value is not None}
        # `answer` wins over `Answer`, unless the user names that.
        named = columns.messages, columns.prompt, columns.reply, columns.text, columns.system
        self._keys |= {normalize(key): key for key in (*self._keys, *named) if key and record.get(key) is not None}
        self.joined = False  # whether a passage or choices became part of the prompt

    def read(self, only_prompts: bool = False) -> Conversation | str:
        """With `only_prompts`, a record that ends without a reply gets a placeholder for the model to regenerate."""
        turns = self._turns(only_prompts)
        if isinstance(turns, str):
            return turns
        self._refuse_media()
        for name in self._filled(LABELS):
            if (verdict := normalize(self._peek(name))) in BAD and not only_prompts:
                raise Unusable(f"whose {name} marks the reply as bad (if it means something else: data.columns.ignore)")
            if verdict in GOOD + BAD:
                self._take(name)
        if only_prompts and turns and read_role(turns[-1]) != "assistant":
            turns = [*turns, PLACEHOLDER]
        messages, _ = conversation = self._conversation(turns)
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and (index == 0 or _is_only_context(message)):
                message["weight"] = 0
            for key in sorted(message.keys() - KNOWN_KEYS - TURN_LABELS):
                self.unused[f"{key} (in messages)"] = message[key]
        if not any(message["role"] == "assistant" and message.get("weight") != 0 for message in messages):
            raise Unusable("without a reply")
        return conversation

    def read_prompt(self) -> Conversation:
        """The record's messages without a final reply. A plain-text document becomes a user message."""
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
        """The turns as a conversation, with the record's tools and system prompt added."""
        messages, _ = conversation = read_conversation(turns, self._take(*TOOLS))
        if not any(message["role"] == "system" for message in messages):
            system = read_text(self._take(*([normalize(self.columns.system)] if self.columns.system else SYSTEMS)))
            messages[:0] = [{"role": "system", "content": system}] if system else []
        return conversation

    def _turns(self, only_prompts: bool) -> list[Any] | str:
        """The record's turns, or its text if it is a plain-text document."""
        columns = self.columns
        chats: tuple[str, ...] = CHATS
        pairs: tuple[tuple[str, str], ...] = PAIRS
        texts: tuple[str, ...] = ("text",)
        if columns.messages or columns.prompt or columns.text:
            chats, texts = ((normalize(name),) if name else () for name in (columns.messages, columns.text))
            pairs = ((normalize(columns.prompt), normalize(columns.reply)),) if columns.prompt and columns.reply else ()
        for name in self._filled(chats):
            if isinstance(turns := _parsed(self._peek(name)), list):
                self._take(name)
                return turns
        begun = [(asked, answered) for asked, answered in pairs if asked in self._keys]
        whole = [(asked, answered) for asked, answered in begun if self._filled([answered])]
        if whole or (begun and only_prompts):
            return self._pair_turns(*(whole or begun)[0])
        if any(answered in self._keys for _, answered in begun):
            raise Unusable("without a reply")
        # `text` is a document only if the record has no chat, prompt or reply column.
        if self._filled(texts) and not self._filled(chain(chats, *pairs)):
            return read_text(self._take(*texts))
        if broken := self._filled(chats):
            raise Unusable(f"whose {broken[0]} is not a list of messages")
        known = ", ".join([*chats, *map("/".join, pairs), *texts])
        raise Unusable(f"with nothing under {known} (data.columns names others)")

    def _pair_turns(self, asked: str, answered: str) -> list[Any]:
        """The turns of a prompt-reply pair. Either column may itself hold a list of messages."""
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
        """The columns among `names` that are not empty and not yet used."""
        return [name for name in names if name in self._keys and self._keys[name] in self.unused]

    def _peek(self, name: str) -> Any:
        return self.unused[self._keys[name]]

    def _take(self, *names: str) -> Any:
        filled = self._filled(names)
        return self.unused.pop(self._keys[filled[0]]) if filled else None


def _is_only_context(reply: Message) -> bool:
    """Whether a reply gets no loss: it is marked as bad, or is empty and would teach the model to say nothing."""
    content = reply["content"]
    answer = split_reasoning(content)[1] if END_THINK in content else content
    is_silent = not answer.strip() and "tool_calls" not in reply
    return is_silent or any(normalize(reply[key]) in BAD for key in reply.keys() & TURN_LABELS)


def _earlier_turns(history: Any) -> list[Any]:
    """A `history` column as messages. It holds either messages or Alpaca's prompt-reply pairs."""
    if turns := _as_messages(history):
        return turns
    pairs = _parsed(history) or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise Unusable("with a history that is neither messages nor pairs of a prompt and a reply")
    return [{"role": r, "content": text} for pair in pairs for r, text in zip(("user", "assistant"), pair, strict=True)]


def _paragraphs(passages: Any) -> str:
    return "\n\n".join(map(read_text, passages)) if isinstance(passages, list) else read_text(passages)


def _listed(choices: Any, answer: Any) -> str:
    """Formats multiple-choice options, one per line. A string, such as "A) one B) two", is left as it is."""
    if isinstance(choices, list) and len(choices) <= len(ascii_uppercase):
        choices = dict(zip(ascii_uppercase, choices, strict=False))
    elif isinstance(choices, dict) and choices.keys() == {"label", "text"}:  # the ARC data set's format
        choices = dict(zip(choices["label"], choices["text"], strict=False))
    if not isinstance(choices, dict):
        return read_text(choices)
    number = normalize(answer).removesuffix(".0")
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
    """Parses a cell that holds a list as JSON or, if pandas saved it, as a Python literal."""
    value = from_json(cell)
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(value.strip())
    return value


def _empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value != value or value in ([], {})  # pandas writes missing values as NaN
