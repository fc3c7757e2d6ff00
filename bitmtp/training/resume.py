"""A run's resume checkpoint. It holds whole tensors, so any number of ranks can take it up."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitmtp.errors import BitMTPError, briefly
from bitmtp.files import check_version, staged
from bitmtp.training.runs import RESUME

FORMAT_VERSION = 2


class Progress(NamedTuple):
    step: int
    latents: dict[str, Tensor]
    moments: dict[int, dict[str, Tensor]]  # AdamW's state: the matrices in order, then the vectors


def write_progress(run: Path, progress: Progress) -> None:
    with staged(run / RESUME) as draft, draft.open("wb") as file:
        torch.save({"format_version": FORMAT_VERSION, **progress._asdict()}, file)
        file.flush()
        os.fsync(file)  # it replaces the only other copy


def read_progress(run: Path) -> Progress | None:
    path = run / RESUME
    if not path.is_file():
        return None
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # the archive reader and the unpickler each have their own
        raise BitMTPError(f"{path} is damaged: {briefly(error)}") from error
    if saved.get("format_version") == 1:
        return _from_version_1(saved)
    check_version(saved, FORMAT_VERSION, path)
    return Progress(*(saved[field] for field in Progress._fields))


def _from_version_1(saved: dict[str, Any]) -> Progress:
    """It was a Lightning checkpoint."""
    latents = {name.removeprefix("network."): tensor for name, tensor in saved["state_dict"].items()}
    return Progress(saved["global_step"], latents, saved["optimizer_states"][0]["state"])
