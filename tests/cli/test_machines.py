"""What a machine lacks is named in one line."""

import os
import re
import sysconfig
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from bitmtp import BitMTPError, devices
from bitmtp.training.checkpoints import ResumeIO
from bitmtp.training.runs import record_run
from tests.helpers import files_under, train_settings


@contextmanager
def files_limited_to(size):
    """Writes then fail part of the way, as on a full disk."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("out", ["packed", "model.gguf"])
def test_an_export_that_runs_out_of_room_leaves_nothing(command, run, out):
    with pytest.raises(SystemExit, match=f"error: cannot write .*{out}: "), files_limited_to(100_000):
        command("export", f"model.path={run}", f"out={out}")
    assert not list(Path().iterdir())


def test_a_checkpoint_that_runs_out_of_room_leaves_the_last():
    Path("a.ckpt").write_text("last")
    with pytest.raises(BitMTPError, match=r"cannot write .*a\.ckpt: File too large"), files_limited_to(100_000):
        ResumeIO().save_checkpoint({"weights": torch.zeros(100_000)}, "a.ckpt")
    assert files_under(".") == {Path("a.ckpt"): b"last"}


@pytest.mark.parametrize("arguments", ["train", "export out=packed"])
def test_a_read_only_folder_is_refused_at_once(command, monkeypatch, arguments):
    monkeypatch.setattr(os, "access", lambda *_: False)  # a mode would not stop root
    with pytest.raises(SystemExit, match=re.escape(f"{Path.cwd()} is read-only; choose another out=")):
        command(*arguments.split())


def test_a_run_finishes_even_if_it_cannot_be_listed_in_the_working_directory():
    Path("runs").write_text("mine")
    record_run(train_settings("out=elsewhere"), finished=True)
    assert Path("elsewhere/run.json").is_file() and Path("runs").read_text() == "mine"


def test_what_triton_lacks_is_named(monkeypatch):
    def refused(cause):
        with pytest.raises(BitMTPError, match=cause):
            devices.require_triton(torch.device("cuda"))

    monkeypatch.setattr(devices, "find_spec", lambda name: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    monkeypatch.setenv("CC", "sh")
    monkeypatch.setattr(sysconfig, "get_path", lambda _: ".")
    monkeypatch.setattr(sysconfig, "get_config_var", lambda _: ".")
    Path("Python.h").touch()
    devices.require_triton(torch.device("cuda"))
    Path("Python.h").unlink()
    refused("install python3-dev")
    monkeypatch.setenv("CC", "no-such-compiler")
    refused("needs a C compiler")
    monkeypatch.setattr(devices, "find_spec", lambda name: None)
    refused("published for Linux")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    refused(r"Tesla T4 has compute capability 7\.5.*device=cpu")
    devices.require_triton(torch.device("cpu"))
