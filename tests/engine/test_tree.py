"""`tree` and `lookup`: their planning, and that they give the tokens of plain decoding."""

import heapq
import random
from dataclasses import replace

import pytest
import torch

from bitmtp import BitMTPError, Engine
from bitmtp.engine import tree
from bitmtp.engine.modes import MODES, Mode
from bitmtp.engine.runtime import Runtime
from bitmtp.engine.state import Proposal, State, Tokens, Tree
from bitmtp.kernels import reference
from bitmtp.kernels.operands import lanes
from bitmtp.training.drafter import _in_tree
from tests.checkpoints import bonsai
from tests.helpers import DEVICE, DEVICES, ON_GPU, questions


def eager(name, rows):
    return MODES[name].model_copy(update={"rows": rows, "backoff": False})


@pytest.fixture(scope="module", params=DEVICES)
def engine(request, drafter_run):
    return Engine.from_pretrained(drafter_run, request.param)


@pytest.fixture(scope="module")
def untouched(engine, run):
    return Engine.from_pretrained(run, engine.device)


def planned_paths(chances, width, ops=reference, device="cpu"):
    """Each row's candidates from the root on. A token is its place among all candidates."""
    drafts, count, _ = chances.shape
    rules = tree.TreeRules(width, drafts, count, 0, lanes(width), lanes(drafts), lanes(drafts + 1))
    state, plan = (
        State(*torch.tensor([[7], [8], [0], [99]], device=device)),
        Tree(*torch.zeros(5, 1, width, dtype=torch.int64, device=device)),
    )
    proposal = Proposal(torch.arange(drafts * count, device=device)[None], chances.view(1, -1).to(device))
    ops.for_each_sequence(
        tree.plan_tree, rules, (state, Tokens(torch.tensor([[50]], device=device)), proposal), (plan,), 1
    )
    tokens, slots, positions, ancestors, parents = (field[0].tolist() for field in plan)
    paths = [[row for row in range(1, width) if bits >> (row - 1) & 1] for bits in ancestors]
    assert tokens[0] == 50 and slots == list(range(7, 7 + width)) and positions == [7 + len(path) for path in paths]
    assert all(paths[row] == [*paths[parents[row]], row] for row in range(1, width))
    return [tuple(tokens[row] % count for row in path) for path in paths[1:]]


@pytest.mark.parametrize(("drafts", "count", "width"), [(5, 4, 32), (3, 8, 13), (12, 2, 16), (1, 8, 2)])
def test_a_tree_holds_the_likeliest_paths(drafts, count, width):
    chances = (3 * torch.randn(drafts, count, count)).softmax(2) * 0.95
    frontier, expected = [(-1.0, ())], []
    while len(expected) < width:
        chance, path = heapq.heappop(frontier)
        expected.append(path)
        for token in range(count * (len(path) < drafts)):
            heapq.heappush(
                frontier, (chance * float(chances[len(path), path[-1] if path else 0, token]), (*path, token))
            )
    assert planned_paths(chances, width) == expected[1:]
    if ON_GPU or width == 13:
        assert planned_paths(chances, width, pytest.importorskip("bitmtp.kernels.triton"), DEVICE) == expected[1:]
    for truth in (*expected[-3:], frontier[0][1]):  # validation's shortcut agrees
        truth = (*truth, *[0] * drafts)[:drafts]
        kept = _in_tree(chances, torch.eye(count, dtype=torch.bool)[list(truth)], width - 1)
        assert kept.tolist() == [truth[: depth + 1] in expected for depth in range(drafts)]


def test_chances_that_are_not_numbers_still_give_a_tree():
    assert len(planned_paths(torch.full((4, 2, 2), torch.nan), 8)) == 7


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.5, "top_k": 20, "top_p": 0.95, "seed": 3}])
def test_they_give_the_untouched_models_tokens_alone_and_batched(engine, untouched, sampling):
    rng = random.Random(0)
    prompts = questions(4) + [rng.choices(range(3, 400), k=length) for length in (1, 61, 513, 1010)]
    expected = [out.token_ids for out in untouched.generate_many(prompts, "ar", 30, **sampling)]
    for mode, size in [
        ("tree", 1),
        (eager("tree", 32), 3),
        (eager("tree", 3), 8),
        ("lookup", 1),
        (eager("lookup", 7), 3),
    ]:
        outs = engine.generate_many(prompts, mode, 30, batch_size=size, **sampling)
        assert [out.token_ids for out in outs] == expected
        assert sum(out.passes for out in outs) < sum(out.decoded for out in outs)


def test_caps_and_stops_cut_at_any_depth(engine):
    prompt = questions(1)[0]
    whole = engine.generate(prompt, "ar", 80)
    for cap in range(14):
        assert engine.generate(prompt, "tree", cap).token_ids == whole.token_ids[:cap]
        stop = whole.text[3 * cap : 3 * cap + 6]
        assert "".join(engine.stream(prompt, "tree", 80, stop=stop)) == whole.text[: whole.text.index(stop)]


def test_triton_kernels_draft_and_verify_a_tree(drafter_run, tensor_core_sums):
    engine = Engine.from_pretrained(drafter_run, DEVICE, kernels="triton", dtype="float32")
    prompt, mode, count = engine.encode(questions(1)[0]), eager("tree", 5), 40 if ON_GPU else 3
    numba = Engine.from_pretrained(drafter_run, "cpu")
    reply = numba.generate(prompt, "ar", 20).token_ids
    starts = (prompt + reply[:done] for done in range(len(reply)))
    prompt = next(start for start in starts if numba.generate(start, mode, 3).commits[0].accepted == 1)
    drafted, on_cpu = (e.generate(prompt, mode, count) for e in (engine, numba))
    assert drafted.token_ids[:3] == on_cpu.token_ids[:3] and drafted.commits[0] == on_cpu.commits[0]
    assert drafted.passes < drafted.decoded


def test_a_drafter_that_rested_drafts_as_if_it_had_not(engine, monkeypatch):
    prompt, rests = engine.encode(questions(2)[1]), iter([True] * 7)
    monkeypatch.setattr("bitmtp.engine.backoff.Backoff.cooling_down", property(lambda _: next(rests, False)))
    monkeypatch.setattr("bitmtp.engine.backoff.Backoff.record", lambda *_: None)
    rested = engine.generate(prompt, MODES["tree"].model_copy(update={"rows": 8}), 30)
    assert [commit.offered for commit in rested.commits[:7]] == [0] * 7
    fresh = engine.generate(prompt + rested.token_ids[:7], eager("tree", 8), 23)
    assert [commit.accepted for commit in rested.commits[7:10]] == [commit.accepted for commit in fresh.commits[:3]]


def test_each_model_defaults_to_its_fastest_lossless_mode(engine, untouched, tmp_path):
    bonsai(tmp_path)
    plain, generic = (Engine.from_pretrained(tmp_path, runtime=r) for r in (None, Runtime(device_step=False)))
    assert [e.mode(None).name for e in (engine, untouched, plain, generic)] == ["tree", "fused", "lookup", "ar"]
    assert plain.runner.mode_at(plain.mode(None, 2048), 2048).width(1) == 1
    with pytest.raises(ValueError, match="at most 32 rows"):
        Mode(name="tree", source="drafter", rows=33)


def test_a_drafter_is_refused_on_another_model(engine):
    def weights(device):
        return ((name, w + 1e-3 if name == "model.norm.weight" else w) for name, w in engine.model.weights(device))

    with pytest.raises(BitMTPError, match="drafter was trained on other weights"):
        Engine(replace(engine.model, weights=weights), device="cpu")
