"""The format of a run's resume checkpoint, and the callback that saves it."""

import logging
import pickle
import signal
import zipfile
from collections.abc import Callable
from io import BytesIO
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import lightning
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import Tensor

from bitmtp.errors import BitMTPError, briefly
from bitmtp.files import check_version, durable
from bitmtp.models.source import MODEL_FOLDER
from bitmtp.training.launch import Signals, Stopped
from bitmtp.training.module import TernaryModule
from bitmtp.training.runs import RESUME
from bitmtp.training.settings import TrainSettings

log = logging.getLogger(__name__)
FORMAT_VERSION = 3
# Entries of Lightning's checkpoint that `Progress` stores itself, or that can be derived from the step.
REPLACED = ("global_step", "state_dict", "optimizer_states", "loops")


class Progress(NamedTuple):
    step: int
    latents: dict[str, Tensor]
    moments: dict[int, dict[str, Tensor]]  # AdamW's state: the matrices in order, then the vectors
    lightning: dict[str, Any]  # the rest of Lightning's checkpoint, such as the callbacks' states


def read_progress(run: Path, verify: bool = True) -> Progress | None:
    """Memory-maps a run's checkpoint. `verify` checks the zip checksums, which PyTorch writes but never checks."""
    path = run / RESUME
    if not path.is_file():
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            if verify and (entry := archive.testzip()):
                raise ValueError(f"the checksum of {entry} is wrong")
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # zipfile and the unpickler share no exception class
        raise BitMTPError(
            f"{path} is damaged ({briefly(error)}). Restore it, or delete it and start a new run from "
            f"model.path={run / MODEL_FOLDER}"
        ) from error
    if saved.get("format_version") == 1:
        latents = {name.removeprefix("network."): tensor for name, tensor in saved["state_dict"].items()}
        return Progress(saved["global_step"], latents, saved["optimizer_states"][0]["state"], {})
    if saved.get("format_version") != 2:
        check_version(saved, FORMAT_VERSION, path)
    return Progress(saved["step"], saved["latents"], saved["moments"], saved.get("lightning", {}))


class ResumeIO(TorchCheckpointIO):
    """Writes the resume checkpoint in our format, and those of users' callbacks in Lightning's."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if Path(path).name == RESUME:
            rest = {key: value for key, value in checkpoint.items() if key not in REPLACED}
            rest = _only_loadable(rest | {"callbacks": _only_loadable(rest["callbacks"])})
            moments = checkpoint["optimizer_states"][0]["state"]
            progress = Progress(checkpoint["global_step"], checkpoint["state_dict"], moments, rest)
            checkpoint = {"format_version": FORMAT_VERSION, **progress._asdict()}
        with durable(Path(path)) as file:  # Lightning's own writer would first copy it all in memory
            torch.save(checkpoint, file)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        progress = read_progress(Path(path).parent, verify=False)  # `prepare` has verified it
        assert progress
        ours = {"global_step": progress.step, "state_dict": progress.latents}
        defaults = {"pytorch-lightning_version": lightning.__version__, "lr_schedulers": [], "callbacks": {}}
        return defaults | progress.lightning | ours | {"optimizer_states": [{"state": progress.moments}]}


def _only_loadable(states: dict[str, Any]) -> dict[str, Any]:
    """Drops the states that `weights_only=True` cannot load, since one would make the whole checkpoint unreadable."""
    kept = {}
    for name, state in states.items():
        try:
            torch.save(state, file := BytesIO())
            kept[name] = torch.load(BytesIO(file.getvalue()), weights_only=True)
        except (pickle.PickleError, TypeError, AttributeError):
            log.warning(f"The state of {name} is not saved: it holds more than tensors, numbers and text")
    return kept


class Checkpointer(Checkpoint):
    """Saves every so many steps or minutes, on a signal and at the end. Each save also updates the model folder.

    It saves just before an optimiser step, when the current weights are known to give a finite gradient.
    """

    def __init__(self, settings: TrainSettings, signals: Signals, write_card: Callable[[Trainer, Path], None]) -> None:
        self.out, self.options, self.signals, self.write_card = settings.out, settings.trainer, signals, write_card
        self.saved_step, self.saved_at, self.finished = 0, monotonic(), False

    def state_dict(self) -> dict[str, Any]:
        return {"finished": self.finished}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.finished = state_dict["finished"]

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        """Rebuilds Lightning's loop state from the step, which also determines the position in the data."""
        loop, step = trainer.fit_loop.epoch_loop, checkpoint["global_step"]
        for counters in (loop.batch_progress.total, loop.manual_optimization.optim_step_progress.total):
            counters.load_state_dict(dict.fromkeys(counters.state_dict(), step))
        self.saved_step = loop._batches_that_stepped = step

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        trainer.should_stop = self.finished  # the run stopped early, but was killed before run.json said so
        # Lightning's SIGTERM handler starts a broadcast in the middle of a step, and saves nothing.
        trainer._signal_connector.register_signal_handlers = self.signals.defer  # type: ignore[method-assign]

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if trainer.global_step and module.plan.compile:
            # The first shapes that torch.compile sees decide its summation order, so show it step 0's again.
            module.trial_step(trainer.datamodule.steps[0])  # type: ignore[attr-defined]
        self.saved_at = monotonic()

    def on_before_optimizer_step(self, trainer: Trainer, module: Any, optimizer: Any) -> None:
        step, minutes = trainer.global_step, self.options.checkpoint_minutes
        is_due = step % self.options.checkpoint_every == 0 or bool(
            minutes and monotonic() > self.saved_at + 60 * minutes
        )
        stop = min(self.signals.received, default=0)
        if trainer.world_size > 1:  # each rank has its own clock, and may be the only one that was signalled
            is_due, stop = (
                trainer.strategy.all_gather(torch.tensor([is_due, stop], device=module.device)).amax(0).tolist()
            )
        if (is_due or stop) and step > self.saved_step:
            self._save(trainer, module, resumable=self.options.keep_latents or bool(stop))
        if stop:
            log.info(
                f"\nStopped by {signal.Signals(stop).name}. Repeat the command to resume {self.out} at step {step:,}"
            )
            raise Stopped(stop)

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        further = trainer.datamodule.steps[trainer.global_step]  # type: ignore[attr-defined]
        module.trial_step(further._replace(micro_batches=further.micro_batches[:1]))
        self.finished = True
        self._save(trainer, module, resumable=self.options.keep_latents)

    def _save(self, trainer: Trainer, module: TernaryModule, resumable: bool) -> None:
        if resumable:
            trainer.save_checkpoint(self.out / RESUME, weights_only=False)
        module.save_model(self.out / MODEL_FOLDER)
        self.write_card(trainer, self.out / MODEL_FOLDER)
        trainer.strategy.barrier()
        self.saved_step, self.saved_at = trainer.global_step, monotonic()
