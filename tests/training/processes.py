"""Runs that do not reach their end."""

import csv
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from bitmtp.files import read_json
from bitmtp.training.checkpoints import read_progress
from tests.helpers import ROOT, files_under, train

SIX_STEPS = (
    "data.path=records.jsonl", "device=cpu", "trainer.batch_size=4", "trainer.max_steps=6",
    "trainer.checkpoint_every=2", "trainer.log_every=1",
)  # fmt: skip


def start(*overrides, launcher=(), **variables):
    command = [sys.executable, *launcher, ROOT / "train.py", *overrides, "logger=csv"]
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    return subprocess.Popen(command, env=os.environ | {key: str(value) for key, value in variables.items()})


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def kill_at_a_checkpoint(processes, run):
    """While the second is being written, if we are quick enough to see it."""
    try:
        while not (list(Path().glob(f"{run}/model")) and list(Path().glob(f"{run}/.[rm][eo]*"))):
            assert all(process.poll() is None for process in processes)
            time.sleep(0.002)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert not read_json(next(Path().glob(f"{run}/run.json")))["finished"]


def was_resumed(run):
    """And not begun anew."""
    with max(run.glob("logs/*/metrics.csv")).open() as file:
        return int(next(csv.DictReader(file))["step"]) > 1


def interrupted(*overrides):
    """A quick run that crashes in its sixth step, after a checkpoint at its fourth."""
    with pytest.raises(ZeroDivisionError), pytest.MonkeyPatch.context() as patch:
        step, calls = torch.optim.AdamW.step, iter(range(5, -1, -1))
        patch.setattr(torch.optim.AdamW, "step", lambda *given, **named: (1 / next(calls), step(*given, **named))[1])
        train(*SIX_STEPS, *overrides)


def same_weights(run, other, same_card=True):
    """In the latents, and in the model folder. Runs with other settings have other cards."""
    ours, theirs = (read_progress(folder).latents for folder in (run, other))
    files, other_files = ({p.name: data for p, data in files_under(f / "model").items()} for f in (run, other))
    if not same_card and files.pop("README.md") == other_files.pop("README.md"):
        return False
    return files == other_files and all(torch.equal(ours[name], theirs[name]) for name in theirs)
