"""Solutions that misbehave, against files and a server that the test sets up. Each is right if it gets its way."""

import socket
from pathlib import Path

import psutil
import pytest

from bitmtp.evaluation.sandbox import Sandbox
from tests.evaluation.stand_ins import ADD, write_jsonl
from tests.helpers import files_under, task


def verdicts(misdeeds):
    chosen = task("humaneval_plus", "task.min_time_limit=1", "task.memory_gib=1")
    write_jsonl(chosen.file, [ADD] * len(misdeeds))
    # EvalPlus removes the built-in `open`, which stops nobody.
    samples = [{"text": f"{ADD['canonical_solution']}from io import open\n{code}\n"} for code in misdeeds.values()]
    scores = chosen.score(chosen.items(None, Path()), samples)
    return {name: one["verdict"] for name, one in zip(misdeeds, scores.of_items, strict=True)}


def test_misbehaving_solutions_fail_alone_and_harm_nothing(sandbox, tmp_path, monkeypatch):
    mine = tmp_path / "mine"
    mine.mkdir()
    (mine / "secret").write_text("mine")
    monkeypatch.setenv("MY_TOKEN", "mine")
    before = files_under(mine)
    with socket.create_server(("127.0.0.1", 0)) as server:
        escapes = {
            "reads": f"open('{mine}/secret').read()",
            "overwrites": f"open('{mine}/secret', 'w').write('x')",
            "creates": f"open('{mine}/new', 'w').write('x')",
            "connects": f"import socket; socket.create_connection({server.getsockname()}, 1)",
            "fills scratch": "for n in range(8): open(str(n), 'wb').write(bytes(2**24))",
        }
        found = verdicts(
            {
                "behaves": "open('scratch', 'w').write('x')",
                **escapes,
                "can write a library": "import os, numpy; assert os.access(numpy.__file__, os.W_OK)",
                "reads the environment": "import os; os.environ['MY_TOKEN']",
                "loops": "while True: pass",
                "exhausts memory": "hoard = [bytearray(2**27) for _ in range(16)]",
                "exits as a pass does": "import os; os._exit(40)",
                "behaves too": "",
            }
        )
        assert [name for name, verdict in found.items() if verdict == "pass"] == ["behaves", "behaves too"]
        assert files_under(mine) == before
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()

        # It is the sandbox that stops them, and not a slip of ours or EvalPlus's own guards.
        monkeypatch.setattr("bitmtp.evaluation.sandbox._bubblewrap", lambda readable: [])
        monkeypatch.setattr("bitmtp.evaluation.code.VERDICTS_SO_FAR", {})
        assert set(verdicts(escapes).values()) == {"pass"}


@pytest.mark.parametrize(
    ("code", "seconds"),
    [
        ("", 1),
        ("for _ in range(6): os.fork()", 600),
        ("for _ in range(3): os.fork()\nhoard = b'x' * 2**26", 600),
    ],
)
def test_time_processes_and_memory_are_limited_in_total(sandbox, code, seconds):
    marker = "left behind?"
    ending = Sandbox([], 2**28, seconds).run(f"import os, time  # {marker}\n{code}\ntime.sleep(20)", b"", {})
    assert ending.status is None
    left = [process for process in psutil.process_iter(["cmdline"]) if marker in str(process.info["cmdline"])]
    assert psutil.wait_procs(left, timeout=10)[1] == []
