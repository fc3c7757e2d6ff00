"""Reading a file of prompts for `bitmtp-generate`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from bitmtp.data.conversations import CHATS, MEDIA, PAIRS, SYSTEMS, TOOLS, RecordReader, layout_columns, normalize
from bitmtp.data.formats import Location, Record, read_file, reading
from bitmtp.data.paths import ARROW, suffix
from bitmtp.data.settings import Columns
from bitmtp.errors import BitMTPError
from bitmtp.models.messages import Conversation, Message, Unusable

PROMPT = "prompt"
ANY_LAYOUT = Columns()
REPLIES = {reply for _, reply in PAIRS}
PROMPT_COLUMNS = layout_columns(ANY_LAYOUT) - REPLIES
# The columns that go with a `prompt`. Unlike a `question`, it is complete, so no passage or choices are appended.
BESIDE_PROMPT = {*SYSTEMS, *TOOLS, *MEDIA, "history"}


class FilePrompt(NamedTuple):
    location: Location
    record: Record
    prompt: str | list[Message]
    tools: list[dict[str, Any]] | None


class PromptFile:
    """The constructor reads and checks every record."""

    def __init__(self, path: Path, column: str | None, chat: bool, defaults: Conversation) -> None:
        """`defaults` holds the system message and the tools for records that have none."""
        if not path.is_file():
            raise BitMTPError(f"{path} is not a file")
        self.path, self._column, self._chat, self._defaults = path, column, chat, defaults
        self.unused: dict[str, None] = {}  # an ordered set of the fields that no prompt uses
        self.prompts: list[FilePrompt] = []
        known_columns = layout_columns(ANY_LAYOUT) | {normalize(column or PROMPT)}
        with reading(path):
            for location, record in read_file(path, known_columns, PROMPT):
                with self.naming(location):
                    self.prompts.append(FilePrompt(location, record, *self._read(record)))
        if not self.prompts:
            raise BitMTPError(f"{path} holds no prompts")

    @contextmanager
    def naming(self, location: Location) -> Iterator[None]:
        """Adds the record's line or number to any error raised inside."""
        try:
            yield
        except BitMTPError as error:
            unit = "record" if suffix(self.path) in ARROW else "line"
            raise BitMTPError(f"{unit} {location} of {self.path}: {error}") from error

    def _read(self, record: Record) -> tuple[str | list[Message], list[dict[str, Any]] | None]:
        fields = self._prompt_fields(record)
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

    def _prompt_fields(self, record: Record) -> Record:
        """The fields that make up the prompt. Reference replies are left out, so a malformed one is no error."""
        filled = {normalize(key): value for key, value in record.items() if value not in (None, "", [])}
        if self._column:
            if normalize(self._column) not in filled:
                raise Unusable(f"with nothing under {self._column}")
            beside = {key: value for key, value in record.items() if normalize(key) in BESIDE_PROMPT}
            return beside | {PROMPT: record.get(self._column, filled[normalize(self._column)])}
        if not PROMPT_COLUMNS & filled.keys():
            raise Unusable(f"with nothing under {', '.join(sorted(PROMPT_COLUMNS))} (column= names another field)")
        kept = {PROMPT, *CHATS, *BESIDE_PROMPT} if PROMPT in filled else filled.keys() - REPLIES
        return {key: value for key, value in record.items() if normalize(key) in kept}
