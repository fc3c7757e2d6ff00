"""Training a drafter for a frozen model."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback

from bitmtp import BitMTPError, Engine
from bitmtp.data.blocks import BlockSteps
from bitmtp.data.packing import Packing
from bitmtp.data.stories import stories
from bitmtp.engine.modes import MODES
from bitmtp.files import read_json
from bitmtp.kernels.reference import pair_chances
from bitmtp.training import drafter
from bitmtp.training.checkpoints import read_progress
from tests.checkpoints import network, save
from tests.helpers import DRAFTER, labelled, questions, quick, relative_error, train, write_records
from tests.training.hooks import adding
from tests.training.processes import SIX_STEPS, interrupted, same_weights

SEEN = []


class Keep(Callback):
    def on_fit_end(self, trainer, module):
        SEEN.append(module)


def module_of(run, *overrides):
    """As it stands after no further step."""
    quick(f"model.path={run}", *DRAFTER, "trainer.max_steps=0", "objective.regenerate=0", adding(Keep), *overrides)
    return SEEN.pop()


def blocks_of(texts, reply, drafts=6, blocks=4):
    batch = {
        "ids": list(map(np.array, texts)),
        "in_reply": [np.arange(len(text)) >= len(text) - reply for text in texts],
    }
    steps = BlockSteps(None, None, 1.0, 1, Packing(10**6, False, 1), 0, drafts=drafts, blocks=blocks)
    return steps.lay_out(batch, np.random.default_rng(0)).micro_batches[0]


def test_a_drafter_learns_and_saves_passes(drafter_run):
    record, engine = read_json(drafter_run / "run.json"), Engine.from_pretrained(drafter_run, "cpu")
    assert record["start_metrics"]["val/tokens_per_pass"] < 1.6 < 2.5 < record["metrics"]["val/tokens_per_pass"]
    outs = engine.generate_many(questions(6), MODES["tree"].model_copy(update={"rows": 16, "backoff": False}), 48)
    measured = sum(out.decoded for out in outs) / sum(out.passes for out in outs)
    assert measured == pytest.approx(record["metrics"]["val/tokens_per_pass"], rel=0.25)


@torch.no_grad()
def test_the_engine_proposes_what_training_computes(drafter_run, monkeypatch):
    """The first text is longer than the drafter's window. Rounding to int8 amplifies float noise."""
    with torch.enable_grad():
        module = module_of(drafter_run)
    engine, proposals = Engine.from_pretrained(drafter_run, "cpu"), []
    propose = engine.drafter.propose
    monkeypatch.setattr(engine.drafter, "propose", lambda *given: proposals.append(propose(*given)) or proposals[-1])
    engine.generate([5], "tree", 1)  # prepares the pass
    story = engine.encode(questions(1)[0])
    story += engine.generate(story, "ar", 20).token_ids
    texts = [story * 14, story]
    batch = blocks_of(texts, 12, blocks=8)
    *_, drafts, found, _ = module._losses(batch)
    tokens, gates = found.tokens.view(2, 8, 6, -1), drafts.gates.view(2, 8, 6, -1)
    confidence, errors = (found.logits - found.log_total[:, None]).exp().view_as(tokens), []
    for example, text in enumerate(texts):
        for block, anchor in enumerate(batch.anchors[example].tolist()):
            engine.generate(text[: anchor + 1], "tree", 1)
            own = tokens[example, block]
            previous = torch.cat([torch.full_like(own[:1], text[anchor]), own[:-1]])
            chances = pair_chances(
                confidence[example, block], module._pair_scores(gates[example, block], previous, own)
            )
            theirs = proposals[-1].tokens.view_as(own), proposals[-1].chances.view_as(chances)
            spread = [torch.zeros(6, 512).scatter(1, t, c[:, 0]) for t, c in ((own, chances), theirs)]
            errors.append(relative_error(*spread))
    assert batch.anchors.max() > 448 and np.median(errors) < 0.05 and np.quantile(errors, 0.8) < 0.2


def test_the_gradient_is_that_of_plain_cross_entropy(drafter_run, monkeypatch):
    monkeypatch.setattr(drafter, "CHUNK_LOGITS", 512 * 7)
    module = module_of(drafter_run)
    answered = (
        [*asked, {"role": "assistant", "content": story.solution}]
        for asked, story in zip(questions(2), stories("test"), strict=False)
    )
    batch = blocks_of([labelled(module.chat, messages)[0] for messages in answered], 9)
    losses, weights, statistics, drafts, found, _ = module._losses(batch)
    text = module.frozen(batch.text)
    top = text.of(batch.replies).logits()[batch.twins.flatten()].topk(4)
    wanted = torch.zeros(len(top.values), 512).scatter(1, top.indices, (4 * top.values).softmax(1))
    logits = text._replace(hidden=drafts.hidden).logits().scatter_add(1, drafts.hints[:, None], drafts.raises[:, None])
    previous = batch.text.tokens.flatten()[batch.replies[batch.twins.flatten()], None].long()
    selected = logits.detach().gather(1, found.tokens) + module._pair_scores(drafts.gates, previous, found.tokens)[:, 0]
    plain = sum(
        F.cross_entropy(*pair, reduction="none")
        for pair in ((logits, wanted), (selected, wanted.gather(1, found.tokens)))
    )
    ours, expected = (
        torch.autograd.grad(
            (x.flatten() * batch.counted.flatten()).sum(), list(module.weights.values()), retain_graph=True
        )
        for x in (losses, plain)
    )
    errors = {name: relative_error(*pair) for name, *pair in zip(module.weights, ours, expected, strict=True)}
    assert {name: error for name, error in errors.items() if not error < 1e-3} == {}
    assert torch.equal(found.tokens, logits.topk(8).indices) and statistics[0, 0] == 2 * 4

    # A row weighs as much as the one before it, if that one's draft was sure, and half as much if it was hopeless.
    mass = logits.softmax(1).gather(1, found.tokens).sum(1)
    chances = (mass * (selected.softmax(1) * (found.tokens == top.indices[:, :1])).sum(1)).view_as(weights)
    assert torch.equal(weights[..., 0], batch.counted[..., 0].float())
    following = weights[..., :-1] * (1 + chances[..., :-1]) / 2 * batch.counted[..., 1:]
    assert torch.allclose(weights[..., 1:], following, atol=1e-4) and not weights.requires_grad


def test_a_float_model_gains_a_drafter_from_bare_prompts_and_keeps_its_files(log):
    save(network("llama"), Path("float"))
    records = [{"prompt": "Why?"}, {"messages": questions(1)[0]}, {"question": "How?", "answer": "So."}]
    Path("prompts.jsonl").write_text("\n".join(map(json.dumps, records)))
    run = quick(
        "model.path=float",
        *DRAFTER,
        "objective.regenerate=6",
        "data.path=prompts.jsonl",
        "trainer.max_steps=2",
        "out=run",
    )
    assert "wrote 3 replies" in (said := log()) and "rounds" not in said
    assert all((run / "model" / file.name).read_bytes() == file.read_bytes() for file in Path("float").iterdir())
    engine = Engine.from_pretrained(run)
    assert engine.model.quantization is None and engine.mode(None).name == "tree"
    assert (
        engine.generate([5, 6], None, 9).token_ids
        == Engine.from_pretrained("float").generate([5, 6], "ar", 9).token_ids
    )


def test_a_drafter_resumes_continues_and_is_exported(command, run, drafter_run):
    options = f"model.path={run}", *DRAFTER, f"data.path={write_records(count=6)}"
    interrupted(*options, "out=run")
    assert same_weights(train(*SIX_STEPS, *options, "out=run"), train(*SIX_STEPS, *options, "out=unbroken"))

    further = quick(f"model.path={drafter_run}", *DRAFTER, "data.validation=0.2", "trainer.max_steps=1", "out=further")
    assert read_json(further / "run.json")["start_metrics"]["val/tokens_per_pass"] > 2.5
    with pytest.raises(BitMTPError, match="has a drafter of 2 layers and 6 drafts"):
        quick(f"model.path={drafter_run}", "objective=drafter")

    command("export", f"model.path={drafter_run}", "out=packed")
    ours, theirs = (
        Engine.from_pretrained(folder, "cpu").generate(questions(1)[0]) for folder in ("packed", drafter_run)
    )
    assert ours.commits == theirs.commits and ours.passes < ours.decoded


def test_two_ranks_find_one_processs_gradient(run, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    options = f"model.path={run}", *DRAFTER, "trainer.max_steps=1", "trainer.batch_size=3", "data.validation=0.1"
    runs = (
        quick(*options, "out=alone"),
        quick(*options, "trainer=ddp", "trainer.devices=2", "trainer.micro_batch_rows=1", "out=two"),
    )
    moments = (torch.cat([state["exp_avg"].flatten() for state in read_progress(r).moments.values()]) for r in runs)
    figures = [read_json(r / "run.json")["metrics"]["gradient_norm"] for r in runs]
    assert relative_error(*moments) < 0.1 and figures[0] == pytest.approx(figures[1], rel=0.02)
