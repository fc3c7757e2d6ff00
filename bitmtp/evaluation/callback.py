"""Scoring a model on a task while it trains."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from pydantic import PositiveInt, validate_call

from bitmtp.engine.engine import Engine
from bitmtp.engine.modes import named_mode
from bitmtp.evaluation.answers import Answerer
from bitmtp.evaluation.speed import measure_speed
from bitmtp.evaluation.task import build_task


class ScoreTask(Callback):
    """At each validation, decodes the first items of a task greedily through the engine, on the first rank."""

    @validate_call
    def __init__(
        self,
        task: dict[str, Any],
        limit: PositiveInt,
        data_dir: Path | None,
        decode: str | None,
        batch_size: PositiveInt,
    ) -> None:
        self.decode = named_mode(decode) if decode else None
        self.task, self.batch_size = build_task(task), batch_size
        self.items = self.task.items(limit, data_dir)
        self.task.check_scorer()
        self.monitor = f"val/{self.task.name}/score"  # lets `require_monitored` refuse a run without validation

    def on_validation_epoch_end(self, trainer: Trainer, module: Any) -> None:
        model, metrics = module.current_model(), {}
        if trainer.is_global_zero:
            engine = Engine(model, module.chat, module.device)
            answerer = Answerer(engine, self.decode, self.task, self.items, self.batch_size)
            samples = sorted(answerer.answer(list(range(len(self.items)))), key=lambda sample: sample["index"])
            score, per_pass = self.task.score(self.items, samples).score, measure_speed(samples)["tokens_per_pass"]
            metrics = {self.monitor: score} | ({f"val/{self.task.name}/tokens_per_pass": per_pass} if per_pass else {})
        module.log_dict(trainer.strategy.broadcast(metrics))
