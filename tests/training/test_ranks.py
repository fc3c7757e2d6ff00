"""Two CPU ranks, started by us, by torchrun as two nodes, and as Slurm would start them."""

from functools import partial
from multiprocessing import set_forkserver_preload
from pathlib import Path

import pytest
import torch

from bitmtp import BitMTPError
from bitmtp.files import read_json
from bitmtp.training.checkpoints import read_progress
from bitmtp.training.launch import _cluster, start_processes
from tests.helpers import relative_error, train, write_records
from tests.training.hooks import Signal, adding
from tests.training.processes import free_port, kill_at_a_checkpoint, same_weights, start, was_resumed


def moments(run):
    return torch.cat([state["exp_avg"].flatten() for state in read_progress(run).moments.values()])


def metrics(run):
    """Clipping would hide a wrong scale from the moments."""
    held_out = "val/next_token_loss", "val/draft_loss", "val/original_loss", "val/start_agreement"
    logged = read_json(run / "run.json")["metrics"]
    return [logged[key] for key in ("gradient_norm", "next_token_loss", "draft_loss", *held_out)]


@pytest.fixture(autouse=True)
def one_thread_each(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # whoever starts them: the count decides the order of sums


@pytest.fixture
def forked_ranks(monkeypatch):
    """Spares each rank that we start its imports. The job still reaches it as a pickle."""
    set_forkserver_preload(["bitmtp.cli.train", "bitmtp.training.train"])
    monkeypatch.setattr("bitmtp.training.launch.start_processes", partial(start_processes, start_method="forkserver"))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_find_one_processs_gradients_and_survive_a_kill(run, strategy, forked_ranks):
    # Five examples in micro-batches of one: the ranks' shares are uneven, and one rank idles once a step.
    common = (
        f"model.path={run}", f"data.path={write_records()}", "objective=distill", "objective.regenerate=60",
        "device=cpu", "model.int8_activations=false", "trainer.batch_size=5", "trainer.max_steps=10",
        "trainer.checkpoint_every=2", "trainer.log_every=1", "data.validation=0.12", "trainer.validate_every=3",
    )  # fmt: skip
    options = *common, f"trainer={strategy}", "trainer.micro_batch_rows=1"
    unbroken = train(*options, "trainer.devices=2", "out=unbroken")
    alone = train(*common, "out=alone")
    assert relative_error(moments(unbroken), moments(alone)) < 1e-3
    assert metrics(unbroken) == pytest.approx(metrics(alone), rel=1e-3)

    slurm = {"SLURM_NTASKS": 2, "SLURM_NTASKS_PER_NODE": 2, "SLURM_NNODES": 1, "SLURM_NODEID": 0}
    slurm |= {"SLURM_STEP_NUM_TASKS": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    kill_at_a_checkpoint([start(*options, **slurm, SLURM_PROCID=r, SLURM_LOCALID=r) for r in (0, 1)], "runs/train/*")

    torchrun = "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    nodes = [start(*options, launcher=(*torchrun, f"--node-rank={node}")) for node in (0, 1)]
    assert [node.wait() for node in nodes] == [0, 0]
    (resumed,) = Path("runs/train").iterdir()
    assert same_weights(resumed, unbroken) and was_resumed(resumed)


def test_a_signal_to_the_process_that_spawned_the_ranks_saves_their_progress():
    options = f"data.path={write_records()}", "device=cpu", "trainer.batch_size=2", "trainer.max_steps=900", "out=run"
    with pytest.raises(SystemExit, match="143"):
        train(*options, "trainer=fsdp", "trainer.devices=2", adding(Signal, name="SIGTERM", step=2, parent=True))
    step = read_progress(Path("run")).step
    assert 2 <= step < 900
    with pytest.raises(SystemExit, match="143"):  # one process takes it up
        train(*options, "trainer.log_every=1", adding(Signal, name="SIGTERM", step=step + 1))
    assert read_progress(Path("run")).step == step + 1 and was_resumed(Path("run"))


def test_srun_starts_ranks_and_sbatch_alone_does_not(monkeypatch):
    for name, value in {"SLURM_NTASKS": "8", "SLURM_NTASKS_PER_NODE": "8", "SLURM_NNODES": "1"}.items():
        monkeypatch.setenv(name, value)
    assert _cluster()[2] is None
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    assert _cluster()[2] == 8
    with pytest.raises(BitMTPError, match="need trainer=ddp"):
        train()


def test_a_ranks_complaint_reaches_the_user_as_it_is(forked_ranks):
    with pytest.raises(BitMTPError, match=r"^the loss or its gradient is not finite after step 1\."):
        train(f"data.path={write_records()}", "device=cpu", "trainer=fsdp", "trainer.devices=2", "trainer.max_steps=3",
              "trainer.learning_rate=1e30", "out=run")  # fmt: skip
