"""Running a job on one process or many, and stopping it on a signal without losing its progress."""

import os
import signal
import sys
from collections.abc import Callable
from datetime import timedelta
from multiprocessing import get_context
from multiprocessing.queues import SimpleQueue
from threading import Thread
from types import FrameType

import torch
from lightning.pytorch.accelerators import Accelerator, CPUAccelerator, CUDAAccelerator
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from torch.multiprocessing.spawn import ProcessException, start_processes

from bitmtp.errors import BitMTPError, one_line
from bitmtp.training.distributed import ManyRanks, OneRank, Ranks
from bitmtp.training.settings import TrainerSettings

Job = Callable[[Ranks], None]
COLLECTIVE_TIMEOUT = timedelta(hours=2)  # the other ranks wait while rank 0 writes a large checkpoint
# Ctrl-C, `kill`, and the two signals with which Slurm can warn of a time limit.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


class Stopped(BaseException):
    """A signal ended the job. Its argument is the signal's number."""


class Signals:
    """From `defer` to the end of the `with` block, stop signals are only recorded. A second Ctrl-C acts at once."""

    def __init__(self) -> None:
        self.received: set[int] = set()
        self._earlier_handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}

    def defer(self) -> None:
        for number in STOP_SIGNALS:
            if self._earlier_handlers[number] is not signal.SIG_IGN:
                signal.signal(number, self._note)

    def __enter__(self) -> "Signals":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)
        if self.received and kind in (None, Stopped):
            raise Stopped(min(self.received)) from None  # Slurm's warning has priority over a SIGTERM

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self.received:
            raise Stopped(number)
        self.received.add(number)


def launch(job: Job, settings: TrainerSettings, device: torch.device) -> None:
    """Calls `job` on every rank. If a signal stopped it, that signal is then passed to the previous handler."""
    while True:
        try:
            return _start(job, settings, device)
        except Stopped as stop:
            (number,) = stop.args
        if callable(handler := signal.getsignal(number)):
            handler(number, None)  # submitit's handler requeues the job on Slurm's warning, and ignores SIGTERM
        if not callable(handler) or number != signal.SIGTERM:
            sys.exit(128 + number)


def outlive_signals(worker: int) -> None:
    """Makes a DataLoader worker ignore signals from Slurm or a terminal, as its death would abort the checkpoint."""

    def exit_when_the_parent_asks() -> None:
        while signal.sigwaitinfo(STOP_SIGNALS).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    Thread(target=exit_when_the_parent_asks, daemon=True).start()


def _start(job: Job, settings: TrainerSettings, device: torch.device) -> None:
    """Runs the job in this process, in the processes that torchrun or Slurm started, or in newly spawned ones."""
    if settings.strategy == "single":
        if (settings.devices or 1) > 1 or _launched() > 1:
            raise BitMTPError("several processes need trainer=ddp or trainer=fsdp")
        return job(OneRank(device))
    try:
        cluster, nodes, here = _cluster()
        count = settings.devices or here or (torch.cuda.device_count() if device.type == "cuda" else 1)
        cluster.validate_settings(count, nodes)
        accelerator: Accelerator = CUDAAccelerator() if device.type == "cuda" else CPUAccelerator()
        devices = accelerator.get_parallel_devices(accelerator.parse_devices(count))
    except Exception as error:  # Lightning raises several exception types for a wrong device count
        raise BitMTPError(f"cannot start trainer={settings.strategy}: {one_line(error)}") from error
    strategy = ManyRanks(parallel_devices=devices, cluster_environment=cluster, timeout=COLLECTIVE_TIMEOUT)
    strategy.num_nodes = nodes
    return job(strategy) if here else _spawn(job, strategy, count, cluster.main_port)


def _spawn(job: Job, strategy: ManyRanks, count: int, port: int) -> None:
    """Spawns the ranks. Lightning's launchers would rerun a sweep's whole command, or start ranks only in `fit`."""
    causes = get_context("spawn").SimpleQueue()
    with Signals() as signals:
        ranks = start_processes(_spawned, (job, strategy, port, causes), count, join=False)
        signals.defer()
        try:
            while not ranks.join(timeout=0.1):
                for rank in ranks.processes if signals.received else ():
                    rank.terminate()  # SIGTERM: a rank that is training saves first
        except ProcessException:
            if causes.empty() and not signals.received:
                raise
        if not causes.empty():
            raise causes.get() from None


def _spawned(rank: int, job: Job, strategy: ManyRanks, port: int, causes: SimpleQueue) -> None:
    """A spawned rank's entry point. Input errors go to the parent, which reports them without a traceback."""
    os.environ |= {"LOCAL_RANK": str(rank), "MASTER_PORT": str(port)}
    try:
        job(strategy)
    except Stopped as stop:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the parent repeats it until every rank has left
        causes.put(stop)
    except (BitMTPError, OSError) as error:
        causes.put(error)
        raise


def _launched() -> int:
    """How many processes torchrun or srun started. Lightning goes by SLURM_NTASKS, which sbatch alone sets too."""
    return int(os.environ.get("WORLD_SIZE" if TorchElasticEnvironment.detect() else "SLURM_STEP_NUM_TASKS", 1))


def _cluster() -> tuple[ClusterEnvironment, int, int | None]:
    """The cluster environment, the number of nodes, and the processes per node if a launcher started them."""
    if TorchElasticEnvironment.detect():
        here = int(os.environ["LOCAL_WORLD_SIZE"])
        return TorchElasticEnvironment(), _launched() // here, here
    if _launched() > 1:
        nodes = int(os.environ["SLURM_NNODES"])
        return SLURMEnvironment(auto_requeue=False), nodes, _launched() // nodes
    return LightningEnvironment(), 1, None
