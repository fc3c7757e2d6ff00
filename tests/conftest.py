import gc
import os
import signal
import sys
from contextlib import chdir
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch
from filelock import FileLock
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when kernels are defined
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"  # an inherited one of weeks overflows the client, and tests would skip
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Transformers would compile its BitNet layers for minutes
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job, and so its children, would ignore Ctrl-C
CACHE = TemporaryDirectory()
os.environ["HF_DATASETS_CACHE"] = CACHE.name
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded_and_elsewhere(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def quick_garbage_collection(monkeypatch):
    """Every job collects garbage. Walking all the libraries' objects each time would take most of a short one."""
    gc.collect()
    gc.freeze()
    for name in ("freeze", "unfreeze"):
        monkeypatch.setattr(gc, name, lambda: None)


def pytest_configure():
    if "TRITON_INTERPRET" in os.environ and find_spec("triton"):
        from tests import interpreter

        interpreter.patch_the_language_once_a_launch()
        interpreter.skip_unused_overflow_checks()


def pytest_collection_modifyitems(items):
    """The longest test goes first. Meanwhile another worker trains `run` and compiles the Numba kernels."""
    items.sort(key=lambda item: "the_quick_start" not in item.name)


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports what is frozen at exit as leaked


@pytest.fixture
def tensor_core_sums(monkeypatch):
    """Tensor cores sum every row of a tile alike. NumPy, which the interpreter calls, does so only in float64."""
    matmul = np.matmul
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: matmul(a, b, dtype=np.float64).astype(dtype))


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs one in this process, and returns what it printed."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        import_module(f"bitmtp.cli.{name}").main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def log(capsys):
    """Gives what training has said since it was last asked."""
    return lambda: capsys.readouterr().out


@pytest.fixture
def hub(monkeypatch, tmp_path):
    from tests.hub import serving

    with serving(monkeypatch, tmp_path / "hub-cache") as server:
        yield server


@pytest.fixture
def sandbox():
    from bitmtp.evaluation.sandbox import NoSandbox
    from tests.helpers import task

    try:
        task("mbpp_plus").check_scorer()
    except NoSandbox as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def train_once(tmp_path_factory):
    """The first xdist worker to ask for a run trains it, and the others share it."""
    from tests.helpers import train

    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def trained(name, *overrides):
        folder = shared / name
        folder.mkdir(exist_ok=True)
        with FileLock(folder / "lock"), chdir(folder):
            if not (folder / "done").exists():
                train(*overrides, f"out={folder / 'run'}")
                (folder / "done").touch()
        return folder / "run"

    return trained


@pytest.fixture(scope="session")
def run(train_once):
    """A short run of the default recipe: fluent, with drafts that are right only some of the time."""
    return train_once("trained", "trainer.max_steps=200", "trainer.batch_size=16", "trainer.validate_every=150")


@pytest.fixture(scope="session")
def drafter_run(run, train_once):
    """A drafter for that model, which is right only some of the time."""
    from tests.helpers import DRAFTER

    options = "data.limit=80", "data.validation=0.1", "trainer.max_steps=40", "trainer.batch_size=6"
    return train_once("drafter", f"model.path={run}", *DRAFTER, *options)


@pytest.fixture(scope="session")
def smollm2():
    from bitmtp import BitMTPError
    from bitmtp.models.source import locate

    try:
        return locate("HuggingFaceTB/SmolLM2-135M-Instruct").path
    except BitMTPError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def data_dir():
    if "BITMTP_DATA" not in os.environ:
        pytest.skip("set BITMTP_DATA to a folder with the tasks' files, as docs/evaluation.md lists them")
    return Path(os.environ["BITMTP_DATA"])
