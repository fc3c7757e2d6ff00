"""`bitmtp-generate`: stream one reply to standard output."""

import sys
from functools import partial
from pathlib import Path

from pydantic import NonNegativeInt, PositiveInt

from bitmtp.cli.arguments import standard_input
from bitmtp.cli.command import run_command
from bitmtp.cli.models import choose_model, load_engine, open_checkpoint
from bitmtp.engine.modes import Mode
from bitmtp.engine.settings import EngineSettings
from bitmtp.errors import BitMTPError
from bitmtp.files import read_jsonl, user_path


class GenerateSettings(EngineSettings):
    decode: Mode | None = None
    chat: bool
    tools: Path | None
    max_new_tokens: PositiveInt
    stop: list[str]
    seed: NonNegativeInt | None


def run(prompt: str | None, settings: GenerateSettings) -> None:
    if prompt is None and not sys.stdin.isatty():
        prompt = standard_input().removesuffix("\n")
    if not prompt:
        raise BitMTPError('pass prompt="..." or pipe the prompt in')
    if settings.tools and not settings.chat:
        raise BitMTPError("tools apply only to a chat prompt, not with chat=false")
    tools = read_jsonl(user_path(settings.tools)) if settings.tools else None
    path, announcement = choose_model(settings.model)
    print(announcement, file=sys.stderr)
    engine = load_engine(open_checkpoint(path, settings.model), settings)
    request = [{"role": "user", "content": prompt}] if settings.chat else prompt
    stream = engine.stream(
        request,
        settings.decode,
        settings.max_new_tokens,
        settings.stop,
        seed=settings.seed,
        **settings.sampling.model_dump(),
        tools=tools,
    )
    for piece in stream:
        print(piece, end="", flush=True)
    print(flush=True)
    done = stream.generation
    print(
        f"{done.decoded} tokens in {done.passes} passes, {done.decoded / done.decode_seconds:,.0f} tok/s, "
        f"finished by {done.finish_reason}" + ("" if done.seed is None else f", seed {done.seed}"),
        file=sys.stderr,
    )


def main() -> None:
    # The prompt bypasses Hydra, whose grammar would read its commas, quotes and ${...}.
    prompts = [argument for argument in sys.argv if argument.startswith("prompt=")]
    sys.argv = [argument for argument in sys.argv if argument not in prompts]
    run_command("generate", GenerateSettings, partial(run, prompts[-1].removeprefix("prompt=") if prompts else None))
