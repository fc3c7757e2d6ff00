import threading
import time
from contextlib import contextmanager
from typing import NamedTuple

import httpx
import openai
import pytest

from bitmtp import Engine
from bitmtp.server.access import listen, reserve_port
from bitmtp.server.app import Api
from bitmtp.server.settings import ServeSettings
from tests.helpers import config


class Running(NamedTuple):
    api: Api
    url: str
    http: httpx.Client
    client: openai.OpenAI

    @property
    def address(self):
        return "127.0.0.1", httpx.URL(self.url).port

    def until(self, condition):
        deadline = time.monotonic() + 60  # only so that a failure ends
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.002)

    def until_idle(self):
        scheduler = self.api.worker.scheduler
        self.until(lambda: not (self.api.queued or scheduler.admitted or self.api.worker._unfinished))
        assert scheduler.cache.pool.in_use == 0


@pytest.fixture(scope="session")
def engine(run):
    return Engine.from_pretrained(run)


@pytest.fixture(scope="session")
def serving():
    """The real HTTP server on a free loopback port, in this process."""
    defaults = config("serve", "max_new_tokens=24")

    @contextmanager
    def serve(engine, key=None, **settings):
        api = Api(engine, ServeSettings(**defaults | settings), "our/model", key)
        with reserve_port("127.0.0.1", 0, bool(key)) as listener:
            url, thread = listen(listener), threading.Thread(target=api.run, args=[listener], daemon=True)
            thread.start()
            with httpx.Client(base_url=url, trust_env=False, timeout=60, verify=False) as http:
                client = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0)
                try:
                    yield Running(api, url, http, client)
                finally:
                    api.http.should_exit = True
                    thread.join(60)

    return serve


@pytest.fixture(scope="module")
def server(serving, engine):
    with serving(engine) as running:
        yield running
