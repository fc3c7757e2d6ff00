"""Training speed and memory beside plain QAT, on random weights and tokens.

Usage: training_speed.py [TRAIN OVERRIDE...] [--only plain|mtp|sft|distill...]
"""

import gc
from argparse import ArgumentParser
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from datasets import Dataset
from hydra import compose, initialize_config_module
from lightning.pytorch import Callback, Trainer
from omegaconf import OmegaConf
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from bitmtp.benchmark.random_weights import random_model
from bitmtp.cli.command import quieten_libraries
from bitmtp.data.cache import Examples
from bitmtp.data.steps import StepData
from bitmtp.devices import clock, describe_device, pick_device
from bitmtp.quant.ternary import ternarize
from bitmtp.training.callbacks import MeanLosses
from bitmtp.training.data import ChatDataModule
from bitmtp.training.distributed import Ranks
from bitmtp.training.launch import launch
from bitmtp.training.network import RoundToInt8
from bitmtp.training.plan import make_plan
from bitmtp.training.prepare import Prepared
from bitmtp.training.qat import QATModule
from bitmtp.training.runs import Inputs
from bitmtp.training.settings import TrainSettings
from bitmtp.training.start import Start, from_scratch
from bitmtp.training.train import build_trainer

SEQUENCES = 16  # of data.max_length rows, in an optimiser step
PLAIN_AT_ONCE = 4
WARM_STEPS, TIMED_STEPS = 1, 3
PARSER = ArgumentParser(description=__doc__)
PARSER.add_argument("overrides", nargs="*")
PARSER.add_argument("--only", nargs="+", default=["plain", "mtp", "sft", "distill"])
ARGUMENTS = PARSER.parse_args()


def settings_for(*overrides: str) -> TrainSettings:
    with initialize_config_module("bitmtp.configs", version_base="1.3"):
        config = compose("train", ["model=bonsai-1.7b", "model.path=null", *ARGUMENTS.overrides, *overrides])
    return TrainSettings.model_validate(OmegaConf.to_container(config, resolve=True)).with_recipe()


def plain_qat(start: Start, length: int, device: torch.device) -> None:
    """Transformers in bfloat16: weights rounded in every forward pass, a dense mask, checkpointing, full logits."""

    class Rounded(RoundToInt8):
        @staticmethod
        def forward(ctx: object, values: Tensor) -> Tensor:
            return ternarize(values, start.scheme, "absmax").dense(values.dtype)

    with device:
        model = AutoModelForCausalLM.from_config(start.architecture.family_config(), dtype=torch.bfloat16).train()
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and start.scheme.covers(f"{name}.weight"):
            layer.forward = lambda x, w=layer.weight: F.linear(RoundToInt8.apply(x), Rounded.apply(w))
        elif start.scheme.covers(f"{name}.weight"):
            layer.forward = lambda tokens, w=layer.weight: F.embedding(tokens, Rounded.apply(w))
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5)
    mask = torch.full((PLAIN_AT_ONCE, 1, length, length), -torch.inf, dtype=torch.bfloat16, device=device).triu(1)

    watch = Stopwatch()
    for step in range(1, WARM_STEPS + TIMED_STEPS + 1):
        batch = torch.randint(model.config.vocab_size, (SEQUENCES, length + 1), device=device)
        for tokens in batch.split(PLAIN_AT_ONCE):
            logits = model(input_ids=tokens[:, :-1], attention_mask=mask, use_cache=False).logits
            F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten()).backward()
            del logits
        optimizer.step()
        optimizer.zero_grad()
        watch.note(step, SEQUENCES * length, device)
    print(f"{watch.result}: plain QAT", flush=True)


class Stopwatch(Callback):
    """Times the steps after the warm-up."""

    def note(self, step: int, rows: int, device: torch.device) -> None:
        if step == WARM_STEPS:
            if device.type == "cuda":
                torch.cuda.reset_peak_memory_stats()
            self.began, self.rows = clock(device), 0
        elif step > WARM_STEPS:
            self.rows += rows
        if step == WARM_STEPS + TIMED_STEPS:
            memory = f", {torch.cuda.max_memory_allocated() / 1e9:.1f} GB" if device.type == "cuda" else ""
            self.result = f"{self.rows / (clock(device) - self.began):,.0f} rows/s{memory}"

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: StepData, index: int) -> None:
        self.note(trainer.global_step, batch.rows, module.device)


def ours(start: Start, length: int, strategy: Ranks, name: str) -> None:
    """The module, data module and trainer of `train.py`, without validation or checkpoints."""
    rng, device = np.random.default_rng(0), strategy.root_device
    settings = settings_for(
        f"objective={name}", "++objective.regenerate=0", f"trainer.max_steps={WARM_STEPS + TIMED_STEPS}"
    )
    plan = make_plan(settings, start.architecture, device, 1)
    original = random_model(start.architecture, start.scheme) if settings.objective.hold else None
    start = replace(start, drafting=start.drafting if settings.objective.drafts else None, original=original)
    block, coverage = start.block_size, settings.objective.coverage
    # With its blocks, which vary a little, such an example just fits the sequence.
    filling = int((length - 2 * (block - 1)) / (1 + coverage * (block - 1) / block)) + 1
    chats = rng.integers(length // 16, length // 3, 4 * SEQUENCES)
    workloads = {f"one example of {length:,} rows": ([filling] * SEQUENCES, 0), "packed chats": (chats, 0.3)}
    for label, (sizes, prompt) in workloads.items():
        table = Dataset.from_dict({
            "ids": [rng.integers(start.architecture.config.vocab_size, size=size) for size in sizes],
            "in_reply": [np.arange(size) > prompt * size for size in sizes],
        })  # fmt: skip
        schedule = replace(settings.schedule("ternary", 1, len(sizes), 0), batch_size=len(sizes))
        prepared = Prepared(
            settings.out, 0, Inputs(), start, [], Examples(table.with_format("numpy"), ""), None, schedule
        )
        watch = Stopwatch()
        trainer = build_trainer(settings, prepared, copy(strategy), [], [MeanLosses(), watch])
        trainer.fit(QATModule(settings, start, schedule, plan), datamodule=ChatDataModule(settings, prepared, plan))
        sizing = f"{plan.micro_batch_rows:,} rows at a time{', recomputed' * plan.gradient_checkpointing}"
        print(f"{watch.result}: {name}, {label}; {sizing}", flush=True)
        del trainer
        gc.collect()


def main(strategy: Ranks) -> None:
    strategy.join()
    settings, device = settings_for(), strategy.root_device
    start, length = from_scratch(settings.model, settings.objective, []), settings.data.max_length
    print(f"Random weights, {start.architecture.parameters / 1e6:,.1f}M parameters, {describe_device(device)}")
    for name in ARGUMENTS.only:
        if name == "plain":
            plain_qat(start, length, device)
        else:
            ours(start, length, strategy, name)
        gc.collect()


if __name__ == "__main__":
    quieten_libraries()
    launch(main, settings_for().trainer, pick_device(settings_for().device))
