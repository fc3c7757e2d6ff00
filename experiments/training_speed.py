"""Training speed and memory beside plain QAT, on random weights and tokens.

Usage: training_speed.py [TRAIN OVERRIDE...] [--only plain|mtp|sft|distill...]
"""

import gc
from argparse import ArgumentParser
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from datasets import Dataset
from hydra import compose, initialize_config_module
from lightning.fabric import Fabric
from omegaconf import OmegaConf
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from bitmtp.data.packing import Packing
from bitmtp.data.steps import Steps
from bitmtp.devices import clock, describe_device, pick_device
from bitmtp.models.model import block_size_of
from bitmtp.quant.ternary import ternarize
from bitmtp.training.learner import Learner
from bitmtp.training.network import Network, RoundToInt8
from bitmtp.training.objective import Objective
from bitmtp.training.plan import make_plan
from bitmtp.training.ranks import launch
from bitmtp.training.settings import TrainSettings
from bitmtp.training.start import Start, from_scratch

SEQUENCES = 16  # of data.max_length rows, in an optimiser step
PLAIN_AT_ONCE = 4
WARM_STEPS, TIMED_STEPS = 1, 3
Step = Callable[[int], int]  # takes the step's number, and gives its real rows
PARSER = ArgumentParser(description=__doc__)
PARSER.add_argument("overrides", nargs="*")
PARSER.add_argument("--only", nargs="+", default=["plain", "mtp", "sft", "distill"])
ARGUMENTS = PARSER.parse_args()


def settings_for(*overrides: str) -> TrainSettings:
    with initialize_config_module("bitmtp.configs", version_base="1.3"):
        config = compose("train", ["model=bonsai-1.7b", "model.path=null", *ARGUMENTS.overrides, *overrides])
    return TrainSettings.model_validate(OmegaConf.to_container(config, resolve=True)).with_recipe()


def plain_qat(start: Start, length: int, device: torch.device) -> Step:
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

    def step(_: int) -> int:
        batch = torch.randint(model.config.vocab_size, (SEQUENCES, length + 1), device=device)
        for tokens in batch.split(PLAIN_AT_ONCE):
            logits = model(input_ids=tokens[:, :-1], attention_mask=mask, use_cache=False).logits
            F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten()).backward()
            del logits
        optimizer.step()
        optimizer.zero_grad()
        return SEQUENCES * length

    return step


def ours(start: Start, length: int, fabric: Fabric, objectives: list[str]) -> Iterator[tuple[str, Step]]:
    """The step of `train.py`, with its packing."""
    rng, learner = np.random.default_rng(0), None
    for name in objectives:
        settings = settings_for(f"objective={name}")
        plan = make_plan(settings, start.architecture, fabric.device, 1)
        learner = learner or Learner(start, settings_for(), plan, fabric)
        frozen = Network(start.architecture, start.scheme, plan).eval() if settings.objective.hold else None
        learner.objective = Objective(settings.objective, learner.network, frozen, plan)
        drafting, coverage = None if name == "sft" else start.drafting, settings.objective.coverage
        block = block_size_of(drafting)
        # With its blocks, which vary a little, such an example just fits the sequence.
        filling = int((length - 2 * (block - 1)) / (1 + coverage * (block - 1) / block)) + 1
        chats = rng.integers(length // 16, length // 3, 4 * SEQUENCES)
        workloads = {f"one example of {length:,} rows": ([filling] * SEQUENCES, 0), "packed chats": (chats, 0.3)}
        for label, (sizes, prompt) in workloads.items():
            table = Dataset.from_dict({
                "ids": [rng.integers(start.architecture.config.vocab_size, size=size) for size in sizes],
                "in_reply": [np.arange(size) > prompt * size for size in sizes],
            })  # fmt: skip
            packing = Packing(plan.rows, plan.sparse, block)
            steps = Steps(table.with_format("numpy"), drafting, coverage, len(sizes), packing, 0)

            def step(number: int, steps: Steps = steps, learner: Learner = learner) -> int:
                data = steps[number]
                learner.update(2e-5, learner.find_gradient(data)[1])
                return data.rows

            yield f"{name}, {label}; {plan.rows:,} rows at a time{', recomputed' * plan.recompute}", step


def report(label: str, step: Step, device: torch.device) -> None:
    on_gpu = device.type == "cuda"
    for number in range(WARM_STEPS):
        step(number)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    began = clock(device)
    rows = sum(step(WARM_STEPS + number) for number in range(TIMED_STEPS))
    memory = f", {torch.cuda.max_memory_allocated() / 1e9:.1f} GB" if on_gpu else ""
    print(f"{rows / (clock(device) - began):,.0f} rows/s{memory}: {label}", flush=True)


def main(fabric: Fabric) -> None:
    settings = settings_for()
    start, length = from_scratch(settings.model, settings.objective, []), settings.data.max_length
    print(f"Random weights, {start.architecture.parameters / 1e6:,.1f}M parameters, {describe_device(fabric.device)}")
    if "plain" in ARGUMENTS.only:
        report("plain QAT", plain_qat(start, length, fabric.device), fabric.device)
        gc.collect()
    for label, step in ours(start, length, fabric, [name for name in ARGUMENTS.only if name != "plain"]):
        report(label, step, fabric.device)


if __name__ == "__main__":
    launch(main, settings_for().trainer, pick_device(settings_for().device))
