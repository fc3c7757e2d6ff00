"""A file's records as prompts to answer."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from bitmtp.data.conversations import CHATS, EXCHANGES, MEDIA, SYSTEMS, TOOLS, RecordReader, layout_columns, plain
from bitmtp.data.formats import Place, Record, read_file, reading
from bitmtp.data.paths import ARROW, suffix
from bitmtp.data.settings import Columns
from bitmtp.errors import BitMTPError
from bitmtp.models.messages import Conversation, Message, Unusable

PROMPT = "prompt"
ANY_LAYOUT = Columns()
REPLIES = {reply for _, reply in EXCHANGES}
ASKING = layout_columns(ANY_LAYOUT) - REPLIES
# A `prompt` is taken as complete: unlike a `question`, it gains no passage or choices from beside it.
BESIDE_PROMPT = {*SYSTEMS, *TOOLS, *MEDIA, "history"}


class FilePrompt(NamedTuple):
    place: Place
    record: Record
    prompt: str | list[Message]
    tools: list[dict[str, Any]] | None


class PromptFile:
    """Reading one checks every record."""

    def __init__(self, path: Path, column: str | None, chat: bool, defaults: Conversation) -> None:
        """`defaults` holds the system message and the tools for records that have none."""
        if not path.is_file():
            raise BitMTPError(f"{path} is not a file")
        self.path, self._column, self._chat, self._defaults = path, column, chat, defaults
        self.unused: dict[str, None] = {}  # the fields that are no part of a prompt, in order
        self.prompts: list[FilePrompt] = []
        with reading(path):
            for place, record in read_file(path, layout_columns(ANY_LAYOUT) | {plain(column or PROMPT)}, PROMPT):
                with self.naming(place):
                    self.prompts.append(FilePrompt(place, record, *self._read(record)))
        if not self.prompts:
            raise BitMTPError(f"{path} holds no prompts")

    @contextmanager
    def naming(self, place: Place) -> Iterator[None]:
        """An error then says which record it is about."""
        try:
            yield
        except BitMTPError as error:
            unit = "record" if suffix(self.path) in ARROW else "line"
            raise BitMTPError(f"{unit} {place} of {self.path}: {error}") from error

    def _read(self, record: Record) -> tuple[str | list[Message], list[dict[str, Any]] | None]:
        fields = self._asking_fields(record)
        reader = RecordReader(fields, ANY_LAYOUT)
        messages, tools = reader.read_prompt()
        used = fields.keys() - reader.unused.keys() | {self._column}
        self.unused |= dict.fromkeys(key for key in record if key not in used)
        if not self._chat:
            if len(messages) > 1 or tools:
                raise Unusable("with several messages or tools as plain text (chat=false)")
            return messages[0]["content"], None
        has_system = any(message["role"] == "system" for message in messages)
        return messages if has_system else self._defaults.messages + messages, tools or self._defaults.tools

    def _asking_fields(self, record: Record) -> Record:
        """Without reference replies, whose faults do not matter here."""
        filled = {plain(key): value for key, value in record.items() if value not in (None, "", [])}
        if self._column:
            if plain(self._column) not in filled:
                raise Unusable(f"with nothing under {self._column}")
            beside = {key: value for key, value in record.items() if plain(key) in BESIDE_PROMPT}
            return beside | {PROMPT: record.get(self._column, filled[plain(self._column)])}
        if not ASKING & filled.keys():
            raise Unusable(f"with nothing under {', '.join(sorted(ASKING))} (column= names another field)")
        kept = {PROMPT, *CHATS, *BESIDE_PROMPT} if PROMPT in filled else filled.keys() - REPLIES
        return {key: value for key, value in record.items() if plain(key) in kept}
