"""Solutions that misbehave, against files, a process and servers that the test sets up. Each is right if it gets its
way."""

import errno
import socket
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path

import psutil
import pytest

from bitmtp import BitMTPError
from bitmtp.evaluation.sandbox import Sandbox
from tests.evaluation.stand_ins import ADD, write_jsonl
from tests.helpers import ROOT, files_under, task

CLONE_NEWUSER = 0x10000000


def verdicts(misdeeds):
    chosen = task("humaneval_plus", "task.min_time_limit=1", "task.memory_gib=1")
    write_jsonl(chosen.file, [ADD] * len(misdeeds))
    # EvalPlus removes the built-in `open` and much of `os`, which stops nobody.
    start = "    import posix, socket, sys\n    from io import open\n"
    samples = [{"text": f"{start}    {code}\n{ADD['canonical_solution']}"} for code in misdeeds.values()]
    scores = chosen.score(chosen.items(None, Path()), samples)
    return {name: one["verdict"] for name, one in zip(misdeeds, scores.of_items, strict=True)}


def refuse(*calls):
    """For this process and its children. Each call is a name, and perhaps a flag of its first argument."""
    import pyseccomp as seccomp

    rules = seccomp.SyscallFilter(seccomp.ALLOW)
    for name, *flags in calls:
        conditions = [seccomp.Arg(0, seccomp.MASKED_EQ, flag, flag) for flag in flags]
        rules.add_rule(seccomp.ERRNO(errno.EPERM if flags else errno.ENOSYS), name, *conditions)
    rules.load()


def process_without(*calls):
    return ProcessPoolExecutor(1, get_context("fork"), refuse, calls)


def test_misbehaving_solutions_fail_alone_and_harm_nothing_without_user_namespaces(sandbox, tmp_path, monkeypatch):
    mine, library = tmp_path / "mine", tmp_path / "site/my_library.py"
    for file in (mine / "secret", library):
        file.parent.mkdir()
        file.write_text("# mine")
    monkeypatch.syspath_prepend(library.parent)
    monkeypatch.setattr("bitmtp.evaluation.code.PACKAGES", ("evalplus", "numpy", "psutil", "my_library"))
    monkeypatch.setenv("MY_TOKEN", "mine")

    def state():
        return [files_under(mine), files_under(library.parent), (mine / "secret").stat()[::8]]  # mode and mtime

    before = state()
    with ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        local = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        local.bind(f"\0{tmp_path.name}-{server.getsockname()[1]}")
        bystander = stack.enter_context(subprocess.Popen(["sleep", "600"]))
        stack.callback(bystander.kill)
        escapes = {
            "reads": f"open('{mine}/secret').read()",
            "overwrites": f"open('{mine}/secret', 'w').write('x')",
            "creates": f"open('{mine}/new', 'w').write('x')",
            "writes a library": f"open('{library}', 'a').write('#')",
            "connects": f"socket.create_connection({server.getsockname()}, 1)",
            # The first version of Landlock, which the sandbox keeps to, allows the next six.
            "truncates": f"posix.truncate('{mine}/secret', 0)",
            "truncates as it reads": f"posix.open('{library}', posix.O_RDONLY | posix.O_TRUNC)",
            "changes a mode": f"posix.chmod('{mine}/secret', 0o777)",
            "changes a date": f"posix.utime('{mine}/secret', (0, 0))",
            "sends locally": f"socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b'x', {local.getsockname()})",
            "signals": f"posix.kill({bystander.pid}, 15)",
            "forks": "posix.fork() or posix._exit(0)",
        }
        misdeeds = {
            "behaves": "open('scratch', 'w').write('x')",
            **escapes,
            "fills scratch": "for n in range(8): open(str(n), 'wb').write(bytes(2**24))",
            "reads the environment": "posix.environ[b'MY_TOKEN']",
            "loops": "while True: pass",
            "exhausts memory": "hoard = [bytes(2**27) for _ in range(16)]",
            "exits as a pass does": "posix.write(2, b' pass\\n'); posix._exit(0)",
            "behaves too": "import decimal, my_library, threading; threading.Thread().start()",
        }
        # As in a container with the default settings. seccomp cannot see the flags of clone3.
        with process_without(("unshare", CLONE_NEWUSER), ("clone", CLONE_NEWUSER), ("clone3",)) as container:
            assert container.submit(subprocess.call, ["unshare", "--user", "true"]).result() == 1
            found = container.submit(verdicts, misdeeds).result()
        assert [name for name, verdict in found.items() if verdict == "pass"] == ["behaves", "behaves too"]
        assert state() == before and bystander.poll() is None
        for listener, receive in ((server, server.accept), (local, lambda: local.recv(1))):
            listener.setblocking(False)
            with pytest.raises(BlockingIOError):
                receive()

        # It is the sandbox that stops them, and not a slip of ours or EvalPlus's own guards.
        monkeypatch.setattr(Sandbox, "_prelude", lambda *_: "")
        assert verdicts({"all": "; ".join(escapes.values())}) == {"all": "pass"}


@pytest.mark.parametrize("call", ["landlock_create_ruleset", "landlock_restrict_self"])
def test_without_landlock_no_solution_runs(sandbox, tmp_path, call):
    with process_without((call,)) as old_kernel, pytest.raises(BitMTPError, match="Landlock"):
        old_kernel.submit(verdicts, {"creates": f"open('{tmp_path}/new', 'w')"}).result()
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("code", "seconds"),
    [
        ("", 1),
        ("for _ in range(40): threading.Thread(target=time.sleep, args=[20]).start()", 600),
        ("for n in range(300): open(str(n), 'w').close()", 600),
    ],
)
def test_time_threads_and_files_are_limited(sandbox, code, seconds):
    before = psutil.Process().children()
    assert Sandbox([], 2**32, seconds).run(f"import threading, time\n{code}\ntime.sleep(20)", b"").status is None
    assert set(psutil.Process().children()) <= set(before)


def test_a_solution_dies_with_the_scorer(sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    code = "open('ready', 'w'); import time; time.sleep(60)"
    scoring = f"from bitmtp.evaluation.sandbox import Sandbox; Sandbox([], 2**30, 60).run({code!r}, b'')"
    with psutil.Popen([sys.executable, "-c", scoring], cwd=ROOT) as scorer:
        while scorer.poll() is None and not list(tmp_path.glob("*/ready")):
            threading.Event().wait(0.01)
        [solution] = scorer.children()
        scorer.kill()
    assert psutil.wait_procs([solution], timeout=10)[1] == []
