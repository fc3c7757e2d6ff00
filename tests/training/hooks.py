"""Callbacks that the tests name on the command line."""

import os
import signal
from pathlib import Path

from lightning.pytorch import Callback


class Signal(Callback):
    """Sent after a step, to this rank or to the process that spawned it."""

    def __init__(self, name, step, parent=False):
        self.number, self.step, self.parent = signal.Signals[name], step, parent

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step and trainer.is_global_zero:
            os.kill(os.getppid() if self.parent else os.getpid(), self.number)


class OddState(Callback):
    def state_dict(self):
        return {"path": Path("anywhere")}


def adding(kind, **arguments):
    fields = "".join(f",{name}:{value}" for name, value in arguments.items())
    return f"+callbacks.{kind.__name__}={{_target_:{kind.__module__}.{kind.__name__}{fields}}}"
