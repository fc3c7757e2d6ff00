"""Running Python that a model wrote, inside bubblewrap.

It gets no network, no environment, and no files but the interpreter and installed libraries, read-only. It
can write only to memory that vanishes with it. This stops careless and ordinarily hostile code; the kernel is
shared, so it does not stop a kernel exploit.
"""

import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import psutil

from bitmtp.errors import BitMTPError

SCRATCH_BYTES = 64 << 20
MOST_PROCESSES = 32
POLL_SECONDS = 0.1
SYSTEM_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache", "/proc/meminfo")
PRELUDE = """import resource
for limit, value in (resource.RLIMIT_AS, {memory}), (resource.RLIMIT_FSIZE, {file}), (resource.RLIMIT_CORE, 0):
    resource.setrlimit(limit, (value, value))
"""


class NoSandbox(BitMTPError):
    """Generated code cannot be confined on this machine."""


class Ending(NamedTuple):
    status: int | None  # the exit status; None if it was stopped at a limit
    complaint: str  # the last line of its standard error


class Sandbox(NamedTuple):
    packages: Sequence[str]  # those that the code may import, and whatever is installed beside them
    memory_bytes: int
    seconds: float

    def run(self, code: str, stdin: bytes, environment: dict[str, str]) -> Ending:
        python = str(Path(getattr(sys, "_base_executable", sys.executable)).resolve())
        sites = sorted({str(Path(str(getattr(find_spec(name), "origin", ""))).parents[1]) for name in self.packages})
        environment = environment | {
            "PYTHONHOME": sys.base_prefix,
            "PYTHONPATH": ":".join(sites),
            "PYTHONHASHSEED": "0",
            "OMP_NUM_THREADS": "1",
        }
        command = [python, "-S", "-c", PRELUDE.format(memory=self.memory_bytes, file=SCRATCH_BYTES) + code]
        command = [*_bubblewrap([python, f"{sys.base_prefix}/lib", f"{sys.base_prefix}/lib64", *sites]), *command]
        with TemporaryFile() as given, TemporaryFile() as errors:
            given.write(stdin)
            given.seek(0)
            process = psutil.Popen(command, stdin=given, stdout=subprocess.DEVNULL, stderr=errors, env=environment)
            status = self._watch(process)
            errors.seek(max(errors.seek(0, 2) - 500, 0))
            return Ending(status, errors.read().decode(errors="replace").strip().rpartition("\n")[2])

    def _watch(self, process: psutil.Popen) -> int | None:
        """The kernel limits each process; this limits all of them together."""
        deadline = time.monotonic() + self.seconds
        while time.monotonic() < deadline:
            with suppress(psutil.TimeoutExpired):
                return process.wait(POLL_SECONDS)
            with suppress(psutil.NoSuchProcess):
                family = process.children(recursive=True)
                if len(family) > MOST_PROCESSES or sum(p.memory_info().rss for p in family) > self.memory_bytes:
                    break
        process.kill()  # bubblewrap takes its whole process namespace with it
        process.wait()
        return None


def _bubblewrap(readable: list[str]) -> list[str]:
    if not (program := shutil.which("bwrap") or shutil.which(f"{sys.prefix}/bin/bwrap")):
        raise NoSandbox("bubblewrap is not installed")
    command = [program, "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL", "--dev", "/dev"]
    for scratch in ("/tmp", "/dev/shm"):
        command += ["--size", str(SCRATCH_BYTES), "--tmpfs", scratch]
    for path in (*SYSTEM_LIBRARIES, *readable):
        command += ["--ro-bind-try", path, path]
    return [*command, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]
