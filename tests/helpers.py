import csv
import json
from functools import cache
from pathlib import Path

import pytest
import torch
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf

from bitmtp.data.stories import stories
from bitmtp.evaluation.task import build_task
from bitmtp.kernels.operands import PAGE, Rows
from bitmtp.models.chat import Chat
from bitmtp.models.messages import read_conversation

ROOT = Path(__file__).parent.parent
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"  # where Triton kernels run: the CPU interprets them
DEVICES = ["cpu", "cuda"] if ON_GPU else ["cpu"]
HALF = torch.bfloat16 if ON_GPU else torch.float16  # the interpreter has no bfloat16 arithmetic
DRAFTER = (
    "objective=drafter", "objective.regenerate=48", "objective.drafter.layers=2", "objective.drafter.drafts=6",
    "objective.drafter.blocks=12",
)  # fmt: skip
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


def config(name, *overrides):
    with initialize_config_module("bitmtp.configs", version_base="1.3"):
        return OmegaConf.to_container(compose(name, list(overrides)), resolve=True)


def task(name, *overrides):
    return build_task(config("eval", f"task={name}", *overrides)["task"])


def files_under(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def train_settings(*overrides):
    from bitmtp.training.settings import TrainSettings

    return TrainSettings.model_validate(config("train", "logger=csv", *overrides))


def train(*overrides):
    from bitmtp.cli.train import run

    settings = train_settings(*overrides)
    run(settings)
    return settings.out


def write_records(path="records.jsonl", count=24):
    records = [{"question": story.question, "answer": story.solution} for story in stories("test")[:count]]
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def quick(*overrides):
    return train(f"data.path={write_records()}", "trainer.batch_size=8", "device=cpu", *overrides)


def logged(run, column):
    """The entries of a run's CSV files that have this column, in order."""
    rows = [row for path in sorted(run.glob("logs/*/metrics.csv")) for row in csv.DictReader(path.open())]
    return [{name: float(cell) for name, cell in row.items() if cell} for row in rows if row.get(column)]


def questions(count):
    return [[{"role": "user", "content": story.question}] for story in stories("test")[:count]]


@cache
def _story_texts():
    return [f"{story.question} {story.solution}" for story in stories("test")]


def small_chat(vocabulary=320):
    return Chat.learn(_story_texts(), vocabulary)


def labelled(chat, messages):
    """The ids through the last reply, and which of them are that reply."""
    prompt, reply, _ = next(chat.encode_replies(read_conversation(messages)))
    return prompt + reply, [False] * len(prompt) + [True] * len(reply)


def chain_and_blocks(cached, device=DEVICE):
    """For each sequence: five chain rows, then blocks of three on the second and on the last of them."""
    slots = torch.tensor(cached, device=device)[:, None] + torch.arange(11, device=device)
    parents = slots[:, [0, 1, 2, 3, 4, 1, 1, 1, 4, 4, 4]].contiguous()
    depths = torch.tensor([0, 0, 0, 0, 0, 1, 2, 3, 1, 2, 3], device=device)
    return Rows(torch.zeros_like(slots), slots, parents + depths, parents, page_tables(cached, device))


def page_tables(cached, device=DEVICE):
    """Pages in no order, with room for a pass after what each sequence has cached."""
    return torch.randperm(len(cached) * (max(cached) // PAGE + 2), dtype=torch.int32).view(len(cached), -1).to(device)


def stream(monkeypatch, workers, kv_heads):
    """Gives a small batch, with `kv_heads` in all, the attention of a large one."""
    from bitmtp.kernels.triton import attention

    monkeypatch.setattr(attention, "STREAM_FROM", 1)
    for name in ("WORKERS", "TREE_WORKERS"):
        monkeypatch.setattr(attention, name, (workers - 0.5) * kv_heads / attention.card().multiprocessors)


def random_cache(rows, kv_heads, size, dtype=torch.float32):
    return torch.randn(rows.pages.numel(), 2 * kv_heads, PAGE, size, device=rows.pages.device).to(dtype)


def relative_error(actual, expected):
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return float((actual - expected).norm() / expected.norm())


def assert_same_activations(actual, expected, tolerance=1e-5):
    assert actual.values.dtype == expected.values.dtype
    if expected.scales is None:
        assert relative_error(actual.values, expected.values) < tolerance
    else:  # a value on a rounding boundary may fall either way
        assert relative_error(actual.scales, expected.scales) < tolerance
        difference = (actual.values.int() - expected.values.int()).abs()
        assert difference.max() <= 1
        assert difference.float().mean() < 100 * tolerance


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
