import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from tests.helpers import ROOT, questions
from tests.test_docs import blocks


def test_an_address_that_cannot_serve_is_reported_before_the_model_loads(command, monkeypatch):
    monkeypatch.setenv("BITMTP_API_KEY", " ")
    with pytest.raises(SystemExit, match=r"error: host=0.0.0.0 .* set a key in BITMTP_API_KEY"):
        command("serve", "model.path=missing", "host=0.0.0.0", "port=0")
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit, match=r"cannot listen .* in use"):
        command("serve", "model.path=missing", f"port={taken.getsockname()[1]}")


def test_defaults_that_cannot_work_are_reported_at_the_start(command, run):
    with pytest.raises(SystemExit, match="greedy only"):
        command("serve", f"model.path={run}", "port=0", "decode=hybrid", "temperature=1")
    with pytest.raises(SystemExit, match="lower max_new_tokens, or raise cache_gb"):
        command("serve", f"model.path={run}", "port=0", "cache_gb=0.0003")


def test_sigterm_lets_requests_finish(run, engine):
    program = [sys.executable, "-c", "from bitmtp.cli.serve import main; main()"]
    arguments = [f"model.path={run}", "port=0", "batch_size=1"]
    environment = os.environ | {"BITMTP_API_KEY": "sesame", "PYTHONPATH": str(ROOT)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*program, *arguments], env=environment, **pipes) as server:
        try:
            url = next(found[0] for line in server.stdout if (found := re.search(r"http://\S+", line)))
            client, (chat,) = openai.OpenAI(base_url=url, api_key="sesame", max_retries=0), questions(1)
            chunks = client.chat.completions.create(model="", messages=chat, n=8, stream=True)
            server.send_signal(signal.SIGTERM)
            texts = [""] * 8
            for chunk in chunks:
                texts[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
            assert texts == [engine.generate(chat).text] * 8
            assert (server.wait(60), server.stdout.read(), list(Path().iterdir())) == (0, "", [])
        finally:
            server.kill()


def test_the_manuals_client(server, capsys):
    (program,) = blocks(ROOT / "docs/serving.md", "python")
    exec(program.replace("http://127.0.0.1:8000", server.url), {})
    assert capsys.readouterr().out.strip()
