"""Many clients, clients that misbehave, and an engine that fails."""

import asyncio
import json
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import aiohttp
import openai
import pytest

from bitmtp import Engine
from tests.helpers import questions

TEXT = "/v1/completions"


def connect(server, body):
    """Sends a request, and reads nothing."""
    connection, content = socket.create_connection(server.address), json.dumps(body)
    head = (
        f"POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(content)}"
    )
    connection.sendall(f"{head}\r\n\r\n{content}".encode())
    return connection


@pytest.fixture
def engine(run):
    """Each test breaks or stops one of its own."""
    return Engine.from_pretrained(run)


class Gate:
    """Lets the engine's thread take only so many steps."""

    def __init__(self, scheduler):
        self.allow, step = (turns := threading.Semaphore(0)).release, scheduler.step
        scheduler.step = lambda: turns.acquire(timeout=60) and step()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.allow(10**4)


def test_200_clients_get_what_they_would_alone(serving, engine):
    rng = random.Random(0)
    kinds = [
        {"max_new_tokens": rng.randint(1, 16), "temperature": rng.choice([0, 1.0]), "seed": seed, "prompt": chat}
        for seed, chat in enumerate(questions(40))
    ]
    alone = [engine.generate(**kind).text for kind in kinds]

    async def client(session, index, fate, stream):
        body = dict(kinds[index], stream=stream)
        body |= {"messages": body.pop("prompt"), "max_tokens": body.pop("max_new_tokens")}
        if fate == "bad":
            body |= rng.choice([{"seed": "x"}, {"stop": "\ud800"}, {"top_p": float("nan")}, {"messages": [{}]}])
        if fate == "hangs up":
            body |= {"max_tokens": 300, "n": 2}
        asking = asyncio.ensure_future(ask(session, body))
        if fate == "hangs up":
            await asyncio.sleep(rng.uniform(0, 0.5))
            asking.cancel()
        else:
            assert await asking == (400 if fate == "bad" else alone[index])

    async def ask(session, body):
        async with session.post("/v1/chat/completions", json=body) as response:
            if not response.ok:
                return response.status
            if not body["stream"]:
                return (await response.json())["choices"][0]["message"]["content"]
            *events, last, _ = (await response.text()).split("\n\n")
            assert last == "data: [DONE]"
            return "".join(json.loads(event[6:])["choices"][0]["delta"].get("content", "") for event in events)

    async def crowd(url):
        async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
            fates = rng.choices(["stays", "hangs up", "bad"], [6, 2, 2], k=200)
            await asyncio.gather(*(client(session, i % 40, fate, rng.random() < 0.5) for i, fate in enumerate(fates)))

    with serving(engine, max_queue=400) as server:
        asyncio.run(crowd(server.url))
        server.until_idle()


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_frees_a_slot_and_a_place_in_the_queue(serving, engine, stream):
    scheduler, body = engine.scheduler, {"prompt": engine.encode(questions(1)[0]), "max_tokens": 200, "stream": stream}
    with serving(engine, batch_size=1, max_queue=2) as server, Gate(scheduler) as gate:
        with connect(server, body), connect(server, body):
            server.until(lambda: len(server.api.worker._unfinished) == 2)
            gate.allow(2)
            server.until(lambda: any(request.generation.passes for request in list(scheduler.admitted)))
            requests = list(server.api.worker._unfinished)
            with pytest.raises(openai.RateLimitError, match="queue is full") as refusal:
                server.client.completions.create(model="", prompt="Ada")
            assert refusal.value.response.headers["Retry-After"] == "1"
        server.until(lambda: not server.api.queued)
        gate.allow(1)
        server.until_idle()
        assert sorted(request.generation.passes for request in requests) == [0, 1]


def test_the_first_text_comes_at_once_and_the_rest_together(serving, engine, monkeypatch):
    monkeypatch.setattr("bitmtp.server.worker.COALESCE_SECONDS", 3600)
    first, *rest = engine.stream(prompt := engine.chat.render(questions(1)[0]), max_new_tokens=24)
    with serving(engine) as server, Gate(engine.scheduler) as gate:
        chunks = server.client.completions.create(model="", prompt=prompt, stream=True)
        gate.allow(2)
        assert next(chunks).choices[0].text == first
        gate.allow(100)
        assert [chunk.choices[0].text for chunk in chunks] == ["".join(rest), ""] and len(rest) > 1


def test_a_client_that_stops_reading_or_sending_is_dropped(serving, engine, monkeypatch):
    monkeypatch.setattr("bitmtp.server.access.STALL_SECONDS", 1)
    monkeypatch.setattr("bitmtp.server.app.STALL_SECONDS", 1)
    with serving(engine) as server, ExitStack() as stack:
        body = {"prompt": [5] * 250, "echo": True, "logprobs": 20, "max_tokens": 1, "n": 32}
        stack.enter_context(connect(server, body))
        silent = stack.enter_context(socket.create_connection(server.address))
        head = f"POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: 9"
        silent.sendall(f"{head}\r\n\r\n{{".encode())
        assert silent.recv(12) == b"HTTP/1.1 408"
        server.until_idle()


def test_a_failed_pass_fails_only_the_requests_in_it(serving, engine, monkeypatch):
    expected, decode = engine.generate("Ada", max_new_tokens=24).text, engine.runner.decode

    def fail_once(*_):
        monkeypatch.setattr(engine.runner, "decode", decode)
        raise MemoryError

    with serving(engine, batch_size=1) as server, ThreadPoolExecutor() as pool:
        monkeypatch.setattr(engine.runner, "decode", fail_once)
        with Gate(engine.scheduler):
            running = server.client.completions.create(model="", prompt="Ada", stream=True)
            waiting = pool.submit(server.client.completions.create, model="", prompt="Ada")
            server.until(lambda: server.api.queued == 2)
        with pytest.raises(openai.APIError, match="MemoryError"):
            list(running)
        assert waiting.result().choices[0].text == expected
        server.until_idle()


@pytest.mark.parametrize("part", ["decode", "on_device"])
def test_health_follows_an_engine_that_keeps_failing(serving, engine, monkeypatch, part):
    monkeypatch.setattr("bitmtp.server.worker.PROBE_SECONDS", 0.01)
    with serving(engine) as server:
        with monkeypatch.context() as broken:
            broken.setattr(engine.runner, part, lambda *_: 1 / 0)
            for _ in range(2):
                with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
                    server.client.completions.create(model="", prompt="Ada", n=2)
                server.until(lambda: server.http.get("/health").status_code == 503)
        server.until(lambda: server.http.get("/health").status_code == 200)
        assert server.client.completions.create(model="", prompt="Ada").choices[0].finish_reason
        server.until_idle()
