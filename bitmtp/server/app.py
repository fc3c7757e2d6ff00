"""The routes, and the life of an HTTP request: its limits, its reply, and its end if the client hangs up."""

import asyncio
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from bitmtp.engine.engine import Engine
from bitmtp.engine.request import Request as EngineRequest
from bitmtp.engine.sampling import GREEDY
from bitmtp.errors import BitMTPError
from bitmtp.server.access import STALL_SECONDS, refuse_web_pages, require_key
from bitmtp.server.completions import ChatCompletion, Completion, Served, TextCompletion, event
from bitmtp.server.protocol import ApiError
from bitmtp.server.settings import ServeSettings
from bitmtp.server.tokens import Vocabulary
from bitmtp.server.worker import Job, Worker

MAX_BYTES_ON_THE_LOOP = 2**14  # of a body: so few are tokenised in a few milliseconds
UVICORN_OPTIONS: dict[str, Any] = {
    "http": "h11",  # httptools is faster, but takes headers of any size, and drops the body of a request to upgrade
    "ws": "none",
    "lifespan": "off",
    "proxy_headers": False,
    "access_log": False,
    "log_level": "warning",
    "timeout_keep_alive": 75,  # longer than clients keep an idle connection, so that none reuses one as it closes
}
T = TypeVar("T")


class Api:
    """An ASGI application. Making it compiles the engine's passes."""

    def __init__(self, engine: Engine, settings: ServeSettings, name: str, key: str | None = None) -> None:
        self.name, self._key, self._created = name, key, int(time.time())
        self.served = Served(name, engine, settings, Vocabulary(engine.chat))
        self.queued = 0  # sequences, from the arrival of their request until its reply is sent
        self.served.prepare(EngineRequest([0], settings.max_new_tokens))  # defaults that cannot work fail here
        self._warm_up()
        self.worker = Worker(engine.scheduler, probe=self._warm_up)
        self._app = FastAPI(openapi_url=None, redirect_slashes=False)
        self._app.add_api_route("/health", self._health)
        self._app.add_api_route("/v1/models", self._models)
        self._app.add_api_route("/v1/models/{name:path}", self._model)
        for path, kind in (("/v1/chat/completions", ChatCompletion), ("/v1/completions", TextCompletion)):
            self._app.add_route(path, CompletionRoute(self, kind), ["POST"])  # type: ignore[arg-type]
        for error in (ApiError, BitMTPError, RecursionError, HTTPException, ClientDisconnect, Exception):
            self._app.add_exception_handler(error, error_response)
        self.http = uvicorn.Server(uvicorn.Config(self, **UVICORN_OPTIONS))

    def run(self, listener: socket.socket) -> None:
        """Until `http` has exited. The engine stays on this thread: on another, it would get a second OpenMP pool,
        and then both pools' threads would sleep between kernels."""
        with ThreadPoolExecutor(thread_name_prefix="http") as pool:
            serving = pool.submit(self.http.run, [listener])
            serving.add_done_callback(lambda _: self.worker.stop())
            try:
                self.worker.run()
            finally:
                self.http.should_exit = self.http.force_exit = True
            serving.result()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if not self._key:
                refuse_web_pages(scope["method"], Headers(scope=scope))
            elif scope["path"] != "/health":
                require_key(Headers(scope=scope), self._key)
        except ApiError as error:
            return await (await error_response(Request(scope), error))(scope, receive, send)
        with suppress(asyncio.CancelledError):  # by a second Ctrl-C, which needs no traceback for each request
            await self._app(scope, receive, send)

    @contextmanager
    def in_queue(self, sequences: int) -> Iterator[None]:
        if self.queued + sequences > (most := self.served.settings.max_queue):
            message = f"the queue is full: it holds {most} sequences"
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})
        self.queued += sequences
        try:
            yield
        finally:
            self.queued -= sequences

    def _warm_up(self) -> None:
        _, engine, settings, _ = self.served
        for sampling in {GREEDY, settings.sampling}:
            list(engine.as_completed([EngineRequest([0], 1, sampling=sampling)], settings.decode, settings.batch_size))

    async def _health(self) -> Response:
        healthy = self.worker.healthy
        return JSONResponse({"status": "ok" if healthy else "failing", "queued": self.queued}, 200 if healthy else 503)

    async def _models(self) -> dict[str, Any]:
        return {"object": "list", "data": [await self._model(self.name)]}

    async def _model(self, name: str) -> dict[str, Any]:
        if name != self.name:
            raise ApiError(404, f"the only model here is {self.name}", "model", "model_not_found")
        context = self.served.engine.model.architecture.context
        return {"id": name, "object": "model", "created": self._created, "owned_by": "bitmtp", "max_model_len": context}


class CompletionRoute:
    """Plain ASGI, so that one block spans a request from its first byte to its reply's last."""

    def __init__(self, api: Api, kind: type[Completion]) -> None:
        self._api, self._kind, self._settings = api, kind, api.served.settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        api = self._api
        with api.in_queue(1), ExitStack() as stack:
            content = await self._read(Request(scope, receive))
            body = await _run(partial(self._kind.BODY.parse, content), in_thread=len(content) > MAX_BYTES_ON_THE_LOOP)
            if body.sequences > (most := self._settings.max_queue):
                raise ApiError(400, f"the request asks for {body.sequences} sequences, and the limit is {most}", "n")
            stack.enter_context(api.in_queue(body.sequences - 1))
            is_long = len(content) * body.n > MAX_BYTES_ON_THE_LOOP
            completion = await _run(partial(self._kind, api.served, body), in_thread=is_long)
            await asyncio.sleep(0)  # requests that came together reach the engine together, and share a prefill pass

            job = Job(api.worker, completion.requests, body.stream)
            stack.callback(job.close)
            hang_up = asyncio.ensure_future(receive())  # after the body, only a disconnection can come
            hang_up.add_done_callback(lambda _: job.close())
            stack.callback(hang_up.cancel)
            await (_send_events if body.stream else _send_whole)(completion, job, send)

    async def _read(self, request: Request) -> bytes:
        content, megabytes = bytearray(), self._settings.max_body_mb
        too_large = ApiError(413, f"the body is larger than {megabytes:g} MB")
        if int(request.headers.get("content-length", 0)) > megabytes * 1e6:
            raise too_large
        try:
            async with asyncio.timeout(STALL_SECONDS):
                async for chunk in request.stream():
                    content += chunk
                    if len(content) > megabytes * 1e6:
                        raise too_large
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {STALL_SECONDS} seconds") from None
        return bytes(content)


async def _send_whole(completion: Completion, job: Job, send: Send) -> None:
    await job.done
    if job.error:
        raise _failure(job)
    content = await _run(completion.whole, in_thread=completion.is_slow_to_write)
    await _start(send, b"application/json", (b"content-length", b"%d" % len(content)))
    await _write(send, content)
    await _write(send, b"", more=False)  # waits for a slow reader, who so keeps a place in the queue


async def _send_events(completion: Completion, job: Job, send: Send) -> None:
    await _start(send, b"text/event-stream", (b"cache-control", b"no-cache"))
    opening = completion.first_events()
    async for updates in job.updates():
        await _write(send, opening + await _run(partial(completion.events, updates), completion.is_slow_to_write))
        opening = b""
    await _write(send, event(_failure(job).body) if job.error else completion.last_events(), more=False)


async def _start(send: Send, media_type: bytes, header: tuple[bytes, bytes]) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", media_type), header]})


async def _write(send: Send, content: bytes, more: bool = True) -> None:
    await send({"type": "http.response.body", "body": content, "more_body": more})


async def _run(work: Callable[[], T], in_thread: bool) -> T:
    """Long work leaves the event loop to the other requests."""
    return await asyncio.to_thread(work) if in_thread else work()


def _failure(job: Job) -> ApiError:
    return ApiError(500, f"the engine could not finish the request: {job.error}")


async def error_response(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            found = error
        case BitMTPError():
            found = ApiError(400, str(error))
        case RecursionError():
            found = ApiError(400, "the request is nested too deeply")
        case ClientDisconnect():
            found = ApiError(400, "the body ended early")
        case HTTPException():
            message = f"{error.detail}: {request.method} {request.scope['path']}"
            found = ApiError(error.status_code, message, headers=error.headers)
        case _:
            found = ApiError(500, f"the server raised {type(error).__name__}; its log has more")
    return JSONResponse(found.body, found.status, found.headers)
