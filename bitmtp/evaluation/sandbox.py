"""Running Python that a model wrote, in one confined process.

It gets no network, no environment, no other process, and no files but Python's libraries, read-only, and a small
scratch folder. This stops careless and ordinarily hostile code; the kernel is shared, so it does not stop a kernel
exploit.
"""

import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import NamedTuple

import psutil

from bitmtp.errors import BitMTPError

SCRATCH_BYTES = 64 << 20
MAX_FILES = 256  # in the scratch folder, or open at once
MAX_THREADS = 32
POLL_SECONDS = 0.02
SYSTEM_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache")
CONFINING_PACKAGES = ("landlock", "pyseccomp")
CONFINE = Path(__file__).with_name("confine.py")  # read as text, since the sandbox does not import BitMTP


class NoSandbox(BitMTPError):
    """Generated code cannot be confined on this machine."""


class ProcessResult(NamedTuple):
    status: int | None  # the exit status; None if the process exceeded a limit
    errors: str  # its standard error, which is a pipe so that the code cannot erase what was written


class Sandbox(NamedTuple):
    packages: Sequence[str]  # the code may import these, and anything installed in the same folders
    memory_bytes: int
    seconds: int

    def run(self, code: str, stdin: bytes) -> ProcessResult:
        if sys.platform != "linux":
            raise NoSandbox("this is not Linux")
        python = str(Path(getattr(sys, "_base_executable", sys.executable)).resolve())
        sites = list(dict.fromkeys(map(_site_of, [*self.packages, *CONFINING_PACKAGES])))
        environment = {
            "PYTHONHOME": sys.base_prefix,
            "PYTHONPATH": ":".join(sites),
            "PYTHONHASHSEED": "0",
            "OMP_NUM_THREADS": "1",
        }
        command = [python, "-SPB", "-c", self._prelude(sites) + code]
        with TemporaryDirectory(prefix="bitmtp-") as scratch, TemporaryFile() as given:
            given.write(stdin)
            given.seek(0)
            with subprocess.Popen(
                command, stdin=given, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, cwd=scratch, env=environment
            ) as process:
                try:
                    status = self._watch(process, Path(scratch))
                finally:
                    process.kill()
                return ProcessResult(status, process.communicate()[1].decode(errors="replace"))

    def _prelude(self, sites: list[str]) -> str:
        readable = [*SYSTEM_LIBRARIES, f"{sys.base_prefix}/lib", f"{sys.base_prefix}/lib64", *sites]
        limits = {
            "AS": self.memory_bytes,
            "STACK": self.memory_bytes,  # for deep recursion, as in EvalPlus
            "CPU": self.seconds + 1,
            "FSIZE": SCRATCH_BYTES,
            "NOFILE": MAX_FILES,
            "CORE": 0,
        }
        return f"{CONFINE.read_text('utf-8')}\nconfine({readable!r}, {limits!r})\n"

    def _watch(self, process: subprocess.Popen[bytes], scratch: Path) -> int | None:
        """Enforces the limits that have no rlimit: wall-clock time, threads and total scratch space."""
        deadline = time.monotonic() + self.seconds
        while time.monotonic() < deadline and psutil.Process(process.pid).num_threads() <= MAX_THREADS:
            with suppress(subprocess.TimeoutExpired):
                process.wait(POLL_SECONDS)
            sizes = [file.stat().st_size for file in scratch.iterdir()]  # the code cannot delete files or make folders
            if len(sizes) > MAX_FILES or sum(sizes) > SCRATCH_BYTES:
                break
            if process.returncode is not None:
                return process.returncode
        return None


def _site_of(package: str) -> str:
    """The site-packages folder in which a package is installed."""
    if not (spec := find_spec(package)) or not spec.origin:
        raise NoSandbox(f"the package {package} is not installed")
    return str(Path(spec.origin).parents[1 if spec.submodule_search_locations else 0])
