"""The rate of `bitmtp-serve` beside the library's, on the same prompts, with a check that the texts are equal.

Usage: server_speed.py MODEL [--tokens 64 640] [--streams 1 32] [--rounds 1] [--seconds 0.7] [--decode MODE]
"""

import asyncio
import json
import re
import subprocess
import sys
from argparse import ArgumentParser
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing import get_context
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import aiohttp

SERVE = "from bitmtp.cli.serve import main; main()"
TOPICS = ["rivers", "volcanoes", "chess", "bread", "telescopes", "bees", "railways", "glaciers"]
FORMS = (
    "Write a long essay on {}.",
    "Write a Python class that simulates {}, with tests.",
    "Tell a long story about {}.",
    "Make up ten arithmetic problems about {}, and solve each step by step.",
)
CHATS = [[{"role": "user", "content": form.format(topic)}] for topic in TOPICS for form in FORMS]


class Case(NamedTuple):
    streams: int
    tokens: int
    rounds: int

    @property
    def chats(self) -> list[list[dict[str, str]]]:
        return [CHATS[index % len(CHATS)] for index in range(self.streams * self.rounds)]


class Timing(NamedTuple):
    seconds: float
    first_text_seconds: float
    tokens: int
    texts: list[str]


async def median_of(run: Callable[[], Awaitable[tuple[float, int, list[str]]]], seconds: float) -> Timing:
    """After one untimed run, which grows the KV cache and captures graphs."""
    await run()
    timings: list[Timing] = []
    while len(timings) < 3 or sum(timing.seconds for timing in timings) < seconds:
        start = perf_counter()
        first_text, tokens, texts = await run()
        timings.append(Timing(perf_counter() - start, first_text, tokens, texts))
    return sorted(timings, key=lambda timing: timing.seconds)[len(timings) // 2]


def time_library(model: str, decode: str | None, cases: list[Case], seconds: float) -> list[Timing]:
    """In a process of its own, so that the client stays light and the engine's memory is freed."""
    from bitmtp import Engine

    engine = Engine.from_pretrained(model)

    async def run(case: Case) -> tuple[float, int, list[str]]:
        outs = engine.generate_many(case.chats, decode, case.tokens, batch_size=case.streams)
        return 0.0, sum(out.decoded for out in outs), [out.reasoning + out.answer for out in outs]

    return [asyncio.run(median_of(partial(run, case), seconds)) for case in cases]


async def ask(session: aiohttp.ClientSession, turn: asyncio.Semaphore, body: dict[str, Any]) -> tuple[float, int, str]:
    """The seconds until the first text, the number of tokens, and the text."""
    async with turn:
        start = perf_counter()
        async with session.post("/v1/chat/completions", json=body) as response:
            content, first_text = await response.content.readany(), perf_counter() - start
            content += await response.content.read()
    if body["stream"]:
        *chunks, last = (json.loads(line.removeprefix(b"data: ")) for line in content.split(b"\n\n")[:-2])
        parts = [chunk["choices"][0]["delta"] for chunk in chunks]
    else:
        last = json.loads(content)
        parts = [last["choices"][0]["message"]]
    text = "".join(part.get("reasoning_content", "") + part.get("content", "") for part in parts)
    return first_text, last["usage"]["completion_tokens"], text


async def time_server(url: str, case: Case, stream: bool, seconds: float) -> Timing:
    options = {"max_tokens": case.tokens, "stream": stream, "stream_options": {"include_usage": True}}
    turn = asyncio.Semaphore(case.streams)
    async with aiohttp.ClientSession(url, raise_for_status=True, connector=aiohttp.TCPConnector(limit=0)) as session:

        async def run() -> tuple[float, int, list[str]]:
            asked = (ask(session, turn, options | {"messages": chat}) for chat in case.chats)
            first_texts, counts, texts = zip(*await asyncio.gather(*asked), strict=True)
            return median(first_texts), sum(counts), list(texts)

        return await median_of(run, seconds)


@contextmanager
def serving(*overrides: str) -> Iterator[str]:
    with subprocess.Popen([sys.executable, "-c", SERVE, "port=0", *overrides], stderr=subprocess.PIPE) as server:
        try:
            for line in map(bytes.decode, server.stderr or ()):
                print(line, end="", file=sys.stderr)
                if url := re.search(r"http://[\d.:]+", line):
                    yield url[0]
                    return
            sys.exit("the server did not start")
        finally:
            server.terminate()


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, nargs="+", default=[64, 640], help="the caps on a reply")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 32], help="requests sent at once")
    parser.add_argument("--rounds", type=int, default=1, help="requests that each stream sends, one after another")
    parser.add_argument("--seconds", type=float, default=0.7, help="the least time for each figure")
    parser.add_argument("--decode")
    args = parser.parse_args()
    cases = [Case(streams, tokens, args.rounds) for streams in args.streams for tokens in args.tokens]
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        library = pool.submit(time_library, args.model, args.decode, cases, args.seconds).result()
    with serving(f"model.path={args.model}", *([f"decode={args.decode}"] if args.decode else [])) as url:
        print("| Streams | Tokens a reply | Library, tok/s | Server | Streamed | First text, ms |\n" + "|---" * 6 + "|")
        for case, alone in zip(cases, library, strict=True):
            served = [asyncio.run(time_server(url, case, stream, args.seconds)) for stream in (False, True)]
            if any((timing.tokens, timing.texts) != (alone.tokens, alone.texts) for timing in served):
                sys.exit(f"the server's text differs from the library's, in {case}")
            rates = " | ".join(f"{t.tokens / t.seconds:,.0f} ({alone.seconds / t.seconds:.0%})" for t in served)
            print(
                f"| {case.streams} | {alone.tokens / len(case.chats):.0f} | {alone.tokens / alone.seconds:,.0f} "
                f"| {rates} | {1000 * served[1].first_text_seconds:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
