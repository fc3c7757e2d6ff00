"""`bitmtp-generate` on a terminal."""

import os
import pty
import select
import subprocess
import sys
import time
from pathlib import Path

import pytest

from bitmtp import Engine
from bitmtp.engine.output import Transcript
from bitmtp.files import read_json
from tests.checkpoints import bonsai
from tests.helpers import ROOT, edit_json, questions

SET_TITLE = "\x1b]0;title\x07\x9b2J\r"
SPELT_OUT = r"\x1b]0;title\x07\x9b2J\r"
FIRST, SECOND = (asked[0]["content"] for asked in questions(2))


def says(role, content):
    return {"role": role, "content": content}


def unruly_model(folder):
    """Every character that it writes is a terminal's command."""
    bonsai(folder)
    edit_json(folder / "config.json", max_position_embeddings=100_000)
    replace = {"type": "Replace", "pattern": {"Regex": r"[\s\S]"}, "content": SET_TITLE}
    decoders = [read_json(folder / "tokenizer.json")["decoder"], replace]
    edit_json(folder / "tokenizer.json", decoder={"type": "Sequence", "decoders": decoders})
    return folder


@pytest.fixture
def chat(command, monkeypatch):
    """Types these lines and Ctrl-D. Gives the messages of each request, and what went to standard error."""

    def run(lines, *arguments):
        asked, stream, typed, notes = [], Engine.stream, list(lines), []

        def next_line(_):
            if not typed:
                raise EOFError
            return typed.pop(0)

        monkeypatch.setattr(Engine, "stream", lambda self, m, **given: asked.append(m) or stream(self, m, **given))
        monkeypatch.setattr("builtins.input", next_line)
        monkeypatch.setattr("bitmtp.cli.chat.note", notes.append)
        monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
        printed = command("generate", *arguments)
        return asked[1:], printed, notes

    return run


def test_a_chat_remembers_until_it_starts_afresh(chat, run):
    system = says("system", "Be 'brief', ${a} = [b]")
    lines = [FIRST, " ", SECOND, "/new", SECOND, "/exit", "Unread"]
    asked, printed, _ = chat(lines, f"model.path={run}", f"system={system['content']}", "max_new_tokens=20")
    replies = [reply.text for reply in Engine.from_pretrained(run).generate_many(asked, max_new_tokens=20)]
    assert asked == [
        [system, says("user", FIRST)],
        [system, says("user", FIRST), says("assistant", replies[0]), says("user", SECOND)],
        [system, says("user", SECOND)],
    ]
    assert printed == "\n".join(replies) + "\n"


def test_a_stopped_reply_stays_as_far_as_it_got(chat, run, monkeypatch):
    extend, passes = Transcript.extend, iter(range(1000))

    def interrupting(transcript, outcome):
        if next(passes) in (2, 6):  # the first two are the warm-up's
            raise KeyboardInterrupt
        return extend(transcript, outcome)

    begun = Engine.from_pretrained(run).generate([says("user", FIRST)], "ar", 3).text
    monkeypatch.setattr(Transcript, "extend", interrupting)
    asked, _, _ = chat(["Never answered", FIRST, SECOND], f"model.path={run}", "decode=ar", "max_new_tokens=9")
    assert asked[-1] == [says("user", FIRST), says("assistant", begun), says("user", SECOND)]


def test_a_full_context_is_named_and_the_chat_goes_on(chat):
    bonsai(Path("model"))
    asked, _, notes = chat(["x" * 480, "Again", "/new", "x" * 600, "Hi"], "model.path=model", "max_new_tokens=40")
    assert notes[2] == "The model's context is full. /new starts afresh."
    assert notes[3].endswith("too many for the model's context of 512. /new starts afresh.")
    assert notes[5].startswith("Not sent") and notes[6].startswith("40 tokens") and asked[-1] == [says("user", "Hi")]


@pytest.mark.parametrize(("is_terminal", "expected"), [(True, SPELT_OUT), (False, SET_TITLE)], ids=["terminal", "pipe"])
def test_only_a_pipe_gets_a_replys_control_characters(command, monkeypatch, is_terminal, expected):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    printed = command("generate", f"model.path={unruly_model(Path('model'))}", "prompt=Hi", "max_new_tokens=3")
    assert expected in printed and printed.replace(expected, "") == "\n"


def test_keys_on_a_real_terminal():
    ours, theirs = pty.openpty()
    code = "import os; os.login_tty(os.dup(0)); from bitmtp.cli.generate import main; main()"
    arguments = [f"model.path={unruly_model(Path('model'))}", "max_new_tokens=90000", "device=cpu"]
    variables = {"PYTHONPATH": str(ROOT), "TERM": "xterm", "INPUTRC": os.devnull}
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    process = subprocess.Popen([sys.executable, "-c", code, *arguments], env=os.environ | variables, **streams)
    os.close(theirs)

    def press(keys, *expected):
        os.write(ours, keys.encode())
        screen, deadline = b"", time.monotonic() + 200  # only so that a failure ends
        for text in expected:
            while text.encode() not in screen:
                assert select.select([ours], [], [], 200)[0] and time.monotonic() < deadline, screen[-500:]
                screen += os.read(ours, 4096)
                assert b"\x1b]" not in screen and b"\x07" not in screen
            screen = screen.partition(text.encode())[2]

    try:
        press("", "Ctrl-D leaves", "> ")
        press("new\x01/\r", "new chat", "> ")  # Ctrl-A goes to the line's start
        press("\x1b[A\r", "new chat", "> ")  # the up arrow recalls it
        press("\x1b[200~/exit\n/exit\x1b[201~\r", SPELT_OUT)  # a paste is one message
        press("\x03", "> ")
        press("Go on\r", SPELT_OUT)
        press("\x03", "> ")
        press("\x04")
        assert process.wait(300) == 0
    finally:
        process.kill()
        os.close(ours)
