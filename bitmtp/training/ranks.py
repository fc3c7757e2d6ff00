"""Running a job on one process or many, through Lightning Fabric."""

import os
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from multiprocessing import get_context
from multiprocessing.queues import SimpleQueue

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.fabric.strategies import DDPStrategy
from torch.multiprocessing.spawn import ProcessException

from bitmtp.errors import BitMTPError, one_line
from bitmtp.training.settings import TrainerSettings

Job = Callable[[Fabric], None]
PATIENCE = timedelta(hours=2)  # ranks wait while the first writes a large checkpoint


def launch(job: Job, settings: TrainerSettings, device: torch.device) -> None:
    """Call `job` on every rank: in the processes that torchrun or Slurm started, else in new ones."""
    if settings.strategy == "single":
        if (settings.devices or 1) > 1 or _launched() > 1:
            raise BitMTPError("several processes need trainer=ddp or trainer=fsdp")
        devices = [device.index] if device.type == "cuda" else 1
        return job(Fabric(accelerator=device.type, devices=devices, plugins=LightningEnvironment()))
    try:
        cluster, nodes, here = _cluster()
        strategy = DDPStrategy(start_method="popen" if here else "spawn", timeout=PATIENCE)
        count = settings.devices or here or (torch.cuda.device_count() if device.type == "cuda" else 1)
        cluster.validate_settings(count, nodes)
        fabric = Fabric(accelerator=device.type, strategy=strategy, devices=count, num_nodes=nodes, plugins=cluster)
    except Exception as error:  # Lightning refuses a wrong count with several kinds
        raise BitMTPError(f"cannot start trainer={settings.strategy}: {one_line(error)}") from error
    if here:
        return fabric.launch(job)
    causes = get_context("spawn").SimpleQueue()
    try:
        fabric.launch(partial(_telling, job, causes))
    except ProcessException:
        if causes.empty():
            raise
        raise causes.get() from None


def _launched() -> int:
    """How many processes torchrun or srun started. Lightning goes by SLURM_NTASKS, which sbatch alone sets too."""
    return int(os.environ.get("WORLD_SIZE" if TorchElasticEnvironment.detect() else "SLURM_STEP_NUM_TASKS", 1))


def _cluster() -> tuple[ClusterEnvironment, int, int | None]:
    """The environment, its nodes, and how many processes a launcher has started on each."""
    if TorchElasticEnvironment.detect():
        here = int(os.environ["LOCAL_WORLD_SIZE"])
        return TorchElasticEnvironment(), _launched() // here, here
    if _launched() > 1:
        nodes = int(os.environ["SLURM_NNODES"])
        return SLURMEnvironment(auto_requeue=False), nodes, _launched() // nodes
    return LightningEnvironment(), 1, None


def _telling(job: Job, causes: SimpleQueue, fabric: Fabric) -> None:
    """Bad input reaches the parent as itself, and not as a traceback."""
    try:
        job(fabric)
    except (BitMTPError, OSError) as error:
        causes.put(error)
        raise
