"""`bitmtp-serve`: OpenAI's API over HTTP."""

import gc
import os
import signal
import sys

from bitmtp.cli.command import run_command
from bitmtp.cli.models import choose_model, load_engine, open_checkpoint
from bitmtp.server.access import KEY_VARIABLE, listen, reserve_port
from bitmtp.server.settings import ServeSettings

# How long the engine's thread waits for the GIL. Python's default of 5 ms is ten passes of a GPU.
GIL_SWITCH_SECONDS = 200e-6


def run(settings: ServeSettings) -> None:
    key = os.environ.get(KEY_VARIABLE, "").strip() or None
    with reserve_port(settings.host, settings.port, has_key=bool(key)) as listener:
        path, announcement = choose_model(settings.model)
        print(announcement, file=sys.stderr)
        engine = load_engine(open_checkpoint(path, settings.model), settings)
        from bitmtp.server.app import Api

        api = Api(engine, settings, settings.name or path, key)
        gc.freeze()  # a full collection of the libraries' objects would stall every stream
        sys.setswitchinterval(GIL_SWITCH_SECONDS)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, api.http.handle_exit)
        print(f"Serving {api.name} at {listen(listener)}/v1", file=sys.stderr, flush=True)
        api.run(listener)


def main() -> None:
    run_command("serve", ServeSettings, run)
