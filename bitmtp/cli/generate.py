"""`bitmtp-generate`: a chat, one streamed reply, or a file of replies."""

import logging
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from bitmtp.cli.arguments import standard_input
from bitmtp.cli.chat import chat, show_reply
from bitmtp.cli.command import note, run_command
from bitmtp.cli.models import choose_model, load_engine, open_checkpoint
from bitmtp.cli.sweeps import current_sweep
from bitmtp.engine.modes import Mode
from bitmtp.engine.settings import EngineSettings
from bitmtp.errors import BitMTPError
from bitmtp.files import read_jsonl, user_path
from bitmtp.models.messages import Conversation, Message, Unusable, read_tool

if TYPE_CHECKING:
    from bitmtp.engine.engine import Stream
    from bitmtp.models.checkpoint import Checkpoint

FREE_TEXT = ("prompt=", "system=")
SWEEP_JOB_FILE = "replies.jsonl"


class GenerateSettings(EngineSettings):
    decode: Mode | None = None
    chat: bool
    tools: Path | None
    max_new_tokens: PositiveInt
    stop: list[str]
    seed: NonNegativeInt | None
    prompts: Path | None
    out: Path | None
    column: str | None
    logprobs: NonNegativeInt | None
    batch_size: PositiveInt | None

    @model_validator(mode="after")
    def _file_settings_go_together(self) -> Self:
        if self.prompts and not self.out:
            raise ValueError("prompts= needs out=, the file for its replies")
        of_files = ["column", "logprobs", "batch_size", *([] if current_sweep() else ["out"])]  # a sweep sets `out`
        if not self.prompts and (stray := [name for name in of_files if getattr(self, name) is not None]):
            raise ValueError(f"{stray[0]}= applies only to a file of prompts: pass prompts=FILE")
        return self


def run(settings: GenerateSettings, prompt: str | None, system: str | None) -> None:
    logging.getLogger("bitmtp").handlers = [logging.StreamHandler(sys.stderr)]  # a warning is no part of a reply
    if not settings.chat and (settings.tools or system is not None):
        raise BitMTPError("tools= and system= apply only to a chat prompt, not with chat=false")
    opening: list[Message] = [] if system is None else [{"role": "system", "content": system}]
    tools = _read_tools(user_path(settings.tools)) if settings.tools else None
    if settings.prompts:
        if prompt is not None:
            raise BitMTPError("pass either prompt= or prompts=, not both")
        return _answer_file(settings, Conversation(opening, tools))
    if prompt is None and not sys.stdin.isatty():
        prompt = standard_input().removesuffix("\n")
    if prompt == "" or (prompt is None and not settings.chat):
        raise BitMTPError('pass prompt="..." or pipe the prompt in')
    options = settings.model_dump(include={"max_new_tokens", "stop", "seed"}) | settings.sampling.model_dump()
    engine = load_engine(_open_model(settings), settings)
    stream: Callable[..., Stream] = partial(engine.stream, decode=settings.decode, tools=tools, **options)
    if prompt is None:
        chat(stream, opening, settings.max_new_tokens)
    else:
        asked = [*opening, {"role": "user", "content": prompt}] if settings.chat else prompt
        show_reply(stream(asked), exact=not sys.stdout.isatty())


def _read_tools(path: Path) -> list[dict[str, Any]]:
    """Checked here, or a fault would wait for the model and be blamed on the first prompt."""
    try:
        return list(map(read_tool, read_jsonl(path)))
    except Unusable as error:
        raise BitMTPError(f"{path}: {error}") from error


def _answer_file(settings: GenerateSettings, defaults: Conversation) -> None:
    """What can be refused without the model is refused before it loads."""
    from bitmtp.cli.prompt_file import ReplyFile, answer
    from bitmtp.data.prompts import PromptFile

    assert settings.prompts and settings.out
    prompts = PromptFile(settings.prompts, settings.column, settings.chat, defaults)
    out = ReplyFile(settings.out / SWEEP_JOB_FILE if current_sweep() else settings.out, settings.prompts)
    checkpoint = _open_model(settings)
    answer(load_engine(checkpoint, settings), checkpoint.source.content_hash(), prompts, out, settings)


def _open_model(settings: GenerateSettings) -> "Checkpoint":
    path, announcement = choose_model(settings.model)
    note(announcement)
    return open_checkpoint(path, settings.model)


def main() -> None:
    # Free text bypasses Hydra, whose grammar would read its commas, quotes and ${...}.
    texts = dict(argument.split("=", 1) for argument in sys.argv if argument.startswith(FREE_TEXT))
    sys.argv = [argument for argument in sys.argv if not argument.startswith(FREE_TEXT)]
    run_command("generate", GenerateSettings, partial(run, prompt=texts.get("prompt"), system=texts.get("system")))
