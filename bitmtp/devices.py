"""Choosing, naming and timing the device."""

import platform
import re
from pathlib import Path
from time import perf_counter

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
