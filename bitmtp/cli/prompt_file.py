"""Answering a file of prompts with a file of replies, which a killed run resumes."""

import json
import re
import secrets
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import islice
from pathlib import Path
from textwrap import shorten
from time import perf_counter
from typing import TYPE_CHECKING, Any

import xxhash
from tqdm import tqdm

from bitmtp.cli.command import note
from bitmtp.data.formats import Record
from bitmtp.data.paths import ARROW, TABLES
from bitmtp.data.prompts import PromptFile
from bitmtp.engine.modes import Mode
from bitmtp.engine.sampling import item_seed
from bitmtp.errors import BitMTPError
from bitmtp.files import CODECS, check_version, differing_keys, locked, read_json, require_writable, write_json
from bitmtp.models.messages import from_json

if TYPE_CHECKING:
    from bitmtp.cli.generate import GenerateSettings
    from bitmtp.engine.engine import Engine
    from bitmtp.engine.output import Generation
    from bitmtp.engine.request import Decoding

FORMAT_VERSION = 1
SEED_BITS = 20  # of a drawn seed: a line's own then stays under 2**53, which every JSON reader holds exactly
QUEUED_BATCHES = 2  # so that a request is waiting whenever a batch slot is free
# JSON allows these in a string, but a terminal obeys them, `splitlines` cuts at them, or UTF-8 cannot hold them.
UNSAFE = re.compile(r"[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class ReplyFile:
    """Lines are added in the prompts' order. A hidden folder beside the file holds the job's record and its lock."""

    def __init__(self, path: Path, prompts: Path) -> None:
        self.path, real = path, path.resolve()
        self._record = real.with_name(f".{real.name}.job") / "job.json"
        if path.exists() and path.samefile(prompts):
            raise BitMTPError(f"{path} is the file of prompts; choose another out=")
        if path == Path("-"):
            raise BitMTPError("replies are written to a file, not to standard output; choose another out=")
        if path.suffix.lower() in (*TABLES, *ARROW, *CODECS):
            raise BitMTPError(f"replies are written as JSON Lines, not as {path.suffix}; choose another out=")
        self._stored()
        require_writable(real.parent)

    @contextmanager
    def claimed(self, conditions: dict[str, Any], seed: int | None) -> Iterator[int]:
        """For this process alone, if any lines in it were made under these conditions. Yields the job's seed."""
        with locked(self._record.parent, self.path):
            stored = self._stored()
            seed = stored.get("seed", secrets.randbits(SEED_BITS)) if seed is None else seed
            wanted = {"format_version": FORMAT_VERSION, **conditions, "seed": seed}
            if not self._has_content:
                write_json(self._record, wanted)
            elif differing := differing_keys(stored, wanted):
                raise BitMTPError(
                    f"{self.path} holds replies that differ in {', '.join(differing)}; choose another out="
                )
            self.path.touch()
            yield seed

    def resume(self, heads: list[bytes]) -> int:
        """Counts the whole lines, and removes a torn one. Each must start with its head, or the file is not ours."""
        done = 0
        with self.path.open("r+b") as file:
            for line in file:
                is_whole, has_end = isinstance(from_json(line.decode(errors="replace")), dict), line.endswith(b"\n")
                fits = done < len(heads) and heads[done].startswith(line[: len(heads[done])])
                if not fits or (has_end and not is_whole):
                    raise BitMTPError(
                        f"line {done + 1} of {self.path} is not as this job wrote it; choose another out="
                    )
                if not is_whole:
                    file.truncate(file.tell() - len(line))
                    break
                if not has_end:
                    file.write(b"\n")
                done += 1
        return done

    @property
    def _has_content(self) -> bool:
        return self.path.exists() and self.path.stat().st_size > 0

    def _stored(self) -> dict[str, Any]:
        """The record of the job that began the file. Empty if the file is new, or has been deleted."""
        if self.path.exists() and not self.path.is_file():
            raise BitMTPError(f"{self.path} is not a file; choose another out=")
        if self.path.exists() and self._record.exists():
            check_version(record := read_json(self._record), FORMAT_VERSION, self._record)
            return record
        if self._has_content:
            raise BitMTPError(f"{self.path} already holds something else; choose another out=")
        return {}


def answer(engine: "Engine", model_hash: str, file: PromptFile, out: ReplyFile, settings: "GenerateSettings") -> None:
    """Checks every prompt, then answers those that `out` has no line for."""
    from bitmtp.engine.request import Request

    size = engine.batch_size(settings.decode, settings.batch_size, len(file.prompts))
    mode = engine.mode(settings.decode, min(size, len(file.prompts)))
    request = Request(
        [0], settings.max_new_tokens, settings.stop, sampling=settings.sampling, logprobs=settings.logprobs
    )

    def prepare(**changes: Any) -> "Decoding":
        return engine.prepare(request._replace(**changes), mode, size)

    prepare()  # a bad setting is no line's fault
    token_ids = []
    for place, _, prompt, tools in file.prompts:
        with file.naming(place):
            token_ids.append(array("i", prepare(prompt=prompt, tools=tools).prompt))
    fields = _reply_fields(engine, settings)
    heads = [_head(prompt.record, fields) for prompt in file.prompts]
    conditions = {"model": model_hash, "prompts": _hash([*heads, *token_ids]), **_conditions(engine, mode, settings)}

    with out.claimed(conditions, settings.seed if settings.temperature else 0) as seed:
        done, count = out.resume(heads), len(heads)
        if done == count:
            return print(f"{out.path} already holds {_replies(count)}, one for each prompt")
        _announce(file, done, seed if settings.temperature else None)
        requests = (prepare(prompt=token_ids[at], seed=item_seed(seed, at)) for at in range(done, count))
        replies = _in_order(engine, requests, QUEUED_BATCHES * size)
        tokens, start = 0, perf_counter()
        with out.path.open("ab") as lines, tqdm(desc="Generating", total=count, initial=done, mininterval=1) as bar:
            for head, reply in zip(heads[done:], replies, strict=True):
                lines.write(head + _json({name: read(reply) for name, read in fields.items()})[1:] + b"\n")
                lines.flush()
                tokens += reply.decoded
                bar.update()
        print(f"Wrote {_replies(count - done)} to {out.path}, at {tokens / (perf_counter() - start):,.0f} tok/s")


def _in_order(engine: "Engine", requests: Iterator["Decoding"], queued: int) -> Iterator["Generation"]:
    """Unlike `as_completed`, this holds only the replies that wait for an earlier one, however long the job."""
    started: deque[Decoding] = deque()
    unfinished: set[object] = set()
    while True:
        for request in islice(requests, queued - len(unfinished)):
            request.on_finish = unfinished.discard
            unfinished.add(request)
            started.append(request)
            engine.scheduler.add(request)
        if not started:
            return
        engine.scheduler.step()
        while started and started[0].finished:
            if started[0].error:
                raise BitMTPError(started[0].error)
            yield started.popleft().generation


def _reply_fields(engine: "Engine", settings: "GenerateSettings") -> dict[str, Callable[["Generation"], Any]]:
    """What a line adds to its record."""
    spelling = cache(engine.chat.spell)

    def entry(token: int, logprob: float) -> dict[str, Any]:
        return {"token": spelling(token), "token_id": token, "logprob": logprob}

    fields: dict[str, Callable[[Generation], Any]] = {
        "text": lambda reply: reply.text,
        "finish_reason": lambda reply: reply.finish_reason,
        "completion_tokens": lambda reply: len(reply.token_ids),
    }
    if settings.temperature:
        fields["seed"] = lambda reply: reply.seed
    if settings.logprobs is not None:
        fields["logprobs"] = lambda reply: [
            entry(token, logprob) | {"top_logprobs": [entry(*other) for other in top]}
            for token, logprob, top in reply.logprobs or ()
        ]
    return fields


def _head(record: Record, reply_fields: Iterable[str]) -> bytes:
    """A line up to its reply's fields. One of the record's own that has such a name gains the prefix `input_`."""
    names = {}
    for name in record.keys() & reply_fields:
        names[name] = name
        while names[name] in record:
            names[name] = f"input_{names[name]}"
    return _json({names.get(name, name): value for name, value in record.items()})[:-1] + b", "


def _json(value: dict[str, Any]) -> bytes:
    text = json.dumps(value, ensure_ascii=False, default=str)  # Parquet has dates and decimals
    return UNSAFE.sub(lambda match: json.dumps(match[0])[1:-1], text).encode()


def _hash(parts: list[Any]) -> str:
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(xxhash.xxh3_128_digest(part))
    return digest.hexdigest()


def _conditions(engine: "Engine", mode: Mode, settings: "GenerateSettings") -> dict[str, Any]:
    """All else that decides a line. The batch size, the number of threads and the choice of a lossless mode do not."""
    from bitmtp.devices import describe_device

    scheme = engine.model.quantization
    return {
        **settings.model_dump(include={"max_new_tokens", "stop", "logprobs"}),
        **settings.sampling.model_dump(),
        "decode": None if mode.lossless else mode.model_dump(),
        "quantization": scheme and scheme.model_dump(),
        "dtype": engine.dtype,
        "device": describe_device(engine.device).partition(",")[0],
        "runtime.width_kernels": engine.runtime.width_kernels,
    }


def _replies(count: int) -> str:
    return "1 reply" if count == 1 else f"{count:,} replies"


def _announce(file: PromptFile, done: int, seed: int | None) -> None:
    if file.unused:
        note(f"Copied, but not shown to the model: {shorten(', '.join(file.unused), 240)}")
    if done:
        note(f"Resuming after {_replies(done)}")
    if seed is not None:
        note(f"Sampling with seed={seed}")
