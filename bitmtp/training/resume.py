"""Reading a run's resume checkpoint, which Lightning writes."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from bitmtp.errors import BitMTPError, one_line
from bitmtp.files import check_version
from bitmtp.training.runs import FORMAT_VERSION, RESUME


class Progress(NamedTuple):
    step: int
    latents: dict[str, Tensor]


def read_progress(run: Path) -> Progress | None:
    path = run / RESUME
    if not path.is_file():
        return None
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # the archive reader and the unpickler each have their own
        raise BitMTPError(f"{path} is damaged: {one_line(error)[:200]}") from error
    check_version(saved, FORMAT_VERSION, path)
    latents = {name.removeprefix("network."): tensor for name, tensor in saved["state_dict"].items()}
    return Progress(saved["global_step"], latents)
