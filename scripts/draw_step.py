"""Draws docs/step.svg: the pass that the step plans for one example, and its attention mask."""

from pathlib import Path

import numpy as np
import torch
from matplotlib import rcParams
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from bitmtp.engine import step
from bitmtp.engine.modes import Mode
from bitmtp.engine.passes import make_rules
from bitmtp.engine.state import Choices, Plan, State
from bitmtp.kernels.reference import visible
from bitmtp.models.model import Drafting

WORDS = ["mask", "sat", "on", "the", "mat", "a", "rug"]
CACHED = ["The", "cat"]

rules = make_rules(Mode(name="fused", lookahead=None, rows=12), Drafting(block_size=4, mask_token_id=0))
state = State(*np.array([len(CACHED), len(CACHED) + 1, 3, 99]))
chain = Choices(*map(np.array, ([1, 2, 3, 4], [1, 0.97, 0.6, 0.75], [0, 0, 5, 6], [0, 0.01, 0.3, 0.05])))
(lanes,) = step.plan(state, chain, rules)
plan = Plan(*(field[: rules.width] for field in lanes[:-1]), lanes.offered)

fields = (torch.tensor(field)[:, None] for field in (plan.slots, plan.positions, plan.parents))
slots = np.arange(plan.slots[-1] + 1)
kinds = np.where(plan.positions == plan.parents, 2, np.where(plan.guesses == 0, 3, 4))
picture = visible(torch.tensor(slots), *fields).numpy() * np.concatenate([[1] * len(CACHED), kinds])
words = [WORDS[token] for token in plan.tokens]
roles = [
    ("pending" if slot == len(CACHED) else "draft") if kind == 2 else f"branch on “{words[parent - len(CACHED)]}”"
    for slot, parent, kind in zip(plan.slots, plan.parents, kinds, strict=True)
]

rcParams.update({"svg.fonttype": "none", "svg.hashsalt": ""})
figure = Figure((7.5, 4.6), layout="constrained")
axes = figure.subplots()
colours = ListedColormap(["#f4f4f4", "#9a9a9a", "#2f78b7", "#8cc06b", "#ee9b3a"])
axes.imshow(picture, colours, vmin=0, vmax=4, interpolation="none", extent=(0, len(slots), len(words), 0))
axes.vlines(slots, 0, len(words), "white")
axes.hlines(range(len(words)), 0, len(slots), "white")
axes.set_xticks(slots + 0.5, CACHED + words, rotation=90)
axes.set_yticks(np.arange(len(words)) + 0.5, words)
axes.secondary_yaxis("right").set_yticks(
    np.arange(len(words)) + 0.5, [f"position {at}, {role}" for at, role in zip(plan.positions, roles, strict=True)]
)
axes.set(xlabel="the cache slots that a row sees", ylabel="rows of the pass")
figure.savefig(Path(__file__).parent.parent / "docs/step.svg", metadata={"Date": None, "Creator": None})
