"""Choosing, naming and timing the device."""

import os
import platform
import re
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter

import psutil
import torch

from bitmtp.errors import BitMTPError


def pick_device(name: str | torch.device | None) -> torch.device:
    """The named device, or the best one."""
    name = str(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise BitMTPError(f"device must be cpu, cuda or cuda:N, not {name!r}")
    device = torch.device(name)
    if device.type == "cpu":
        return device
    if (device.index or 0) >= torch.cuda.device_count():
        raise BitMTPError(f"device is {name}, but PyTorch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def require_triton(device: torch.device, remedy: str = "pass device=cpu") -> None:
    """Refuses a GPU on which Triton's kernels would end in a compiler's traceback."""
    if device.type == "cuda" and (obstacle := _triton_obstacle(device)):
        raise BitMTPError(f"{obstacle}, or {remedy}")


def _triton_obstacle(device: torch.device) -> str | None:
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:  # no bfloat16, and Triton's int8 products need Ampere's tensor cores
        return f"{describe_device(device)} has compute capability {major}.{minor}: use a GPU of 8.0 (Ampere) or later"
    if not find_spec("triton"):
        return "GPU kernels need Triton, which is published for Linux: install it (on Windows, under WSL)"
    # Triton builds a C extension to launch its kernels.
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler, and there is none: install gcc or set CC"
    folders = sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY")
    if not any(Path(folder, "Python.h").is_file() for folder in folders):
        return "Triton needs Python's headers, and there is no Python.h: install python3-dev"
    return None


def memory_limit(device: torch.device) -> int:
    """The bytes that this process could hold. On a GPU, that leaves out what others hold."""
    if device.type == "cpu":
        return psutil.virtual_memory().total
    unused, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(unused + torch.cuda.memory_reserved(device), allowed)


def free_memory(device: torch.device) -> int:
    """The bytes that it could take now, beside what it holds."""
    if device.type == "cpu":
        return psutil.virtual_memory().available
    return memory_limit(device) - torch.cuda.memory_allocated(device)


def clock(device: torch.device) -> float:
    """Seconds, once the device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return perf_counter()


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpus = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.+)", cpus.read_text()) if cpus.exists() else []
    return f"{names[0] if names else platform.machine()} CPU, {torch.get_num_threads()} threads"
