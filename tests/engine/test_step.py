"""Planning and acceptance, on a toy model whose every prediction depends on exactly what its row sees."""

import random
from types import SimpleNamespace

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from bitmtp.engine.backoff import Backoff
from bitmtp.engine.costs import CostModel
from bitmtp.engine.modes import MODES, Mode
from bitmtp.engine.output import Transcript
from bitmtp.engine.request import BatchKey, Decoding
from bitmtp.engine.runner import Runner
from bitmtp.engine.runtime import Runtime
from bitmtp.engine.sampling import GREEDY
from bitmtp.engine.scheduler import Scheduler
from bitmtp.kernels import reference
from bitmtp.kernels.operands import PAGE, Cache
from bitmtp.models.model import Drafting
from tests.engine import paper
from tests.helpers import DEVICE, ON_GPU, ROOT

MASK, NEW_TOKENS = 50, 40
MASK_MODES = {name: mode for name, mode in MODES.items() if mode.source == "masks"}
HONEST = "as often as it is confident"


class ToyModel:
    """Stands in for `Transformer`. Its cache holds the tokens themselves."""

    config, architecture = SimpleNamespace(vocab_size=MASK + 1), SimpleNamespace(context=400, parameters=10**6)
    ternary = True

    def __init__(self, draft_accuracy, steps=reference, device="cpu"):
        """`steps` is the set of kernels that plans and accepts."""
        self.draft_accuracy, self.device, self.widths = draft_accuracy, torch.device(device), []
        self.kernels = SimpleNamespace(top_tokens=self.top_tokens, for_each_sequence=steps.for_each_sequence)
        self.kernels.SEGMENT, self.kernels.compile_ahead = reference.SEGMENT, lambda run: None

    def top_tokens(self, pairs, count):
        """Wrong drafts are one too high, so the second choice is then right."""
        token, confidence = pairs.T
        tokens, confidences = [token, (token - 1) % MASK], [confidence, (1 - confidence) * 0.8]
        return torch.stack(tokens[:count]).long(), torch.stack(confidences[:count])

    def after(self, seen):
        """The next token after real ones; after masks, a guess at what would follow."""
        real = [token for token in seen if token != MASK]
        for _ in range(len(seen) - len(real) + 1):
            real.append(hash(tuple(real)) % MASK)
        rng = random.Random(hash(tuple(seen)))
        confidence = rng.choice([0.25, 0.5, 0.75, 1.0, 1.0, 1.0])
        right = seen[-1] != MASK or rng.random() < (
            confidence if self.draft_accuracy == HONEST else self.draft_accuracy
        )
        return real[-1] if right else (real[-1] + 1) % MASK, confidence

    def predict(self, tokens):
        return [self.after(tokens[: end + 1]) for end in range(len(tokens))]

    def new_cache(self, pages):
        layers = torch.full((1, pages, PAGE), -1, device=self.device)
        return Cache(layers, None, layers[0].int())

    def forward(self, rows, cache, prefill=False):
        cache.layers[0][reference.locate(rows.pages, rows.slots)] = rows.tokens
        return rows, cache

    def head_input(self, stream):
        return stream

    def logits(self, x, prefill, only_top=False):
        rows, cache = x
        self.widths.append(rows.slots.shape[1])
        texts = cache.layers[0][rows.pages].flatten(1)
        slots = torch.arange(texts.shape[1], device=self.device)
        sees = reference.visible(slots, *(x[..., None] for x in (rows.slots, rows.positions, rows.parents)))
        seen = [stored[mask].tolist() for stored, masks in zip(texts, sees, strict=True) for mask in masks]
        assert [len(tokens) - 1 for tokens in seen] == rows.positions.flatten().tolist()
        return torch.tensor([self.after(tokens) for tokens in seen], device=self.device)


def scheduled(model, prompts, caps, mode, block_size, size):
    runner = Runner(model, None, Drafting(block_size=block_size, mask_token_id=MASK), Runtime(graphs=False))
    scheduler, key, requests = Scheduler(runner), BatchKey(mode, size, False), []
    for prompt, cap in zip(prompts, caps, strict=True):
        limit, transcript = len(prompt) + cap, Transcript(None, [], cap)
        lengths = {"first_output": 0, "slots": limit + 32, "limit": limit}
        requests.append(Decoding(prompt=prompt, batch_key=key, sampling=GREEDY, transcript=transcript, **lengths))
        scheduler.add(requests[-1])
    return scheduler, requests


def decode(model, prompts, mode, block_size):
    """Each prompt's new tokens and passes. Checks the alignment of state and cache after every pass."""
    mode = mode.model_copy(update={"backoff": False, "rows": mode.rows or 2 * block_size})
    scheduler, requests = scheduled(model, prompts, [NEW_TOKENS] * len(prompts), mode, block_size, len(prompts))
    while not all(request.finished for request in requests):
        scheduler.step()
        [batch] = scheduler.batches.values()
        state, chain, _, pages, _ = batch.slots.first(len(prompts))
        for slot, request in batch.running.items():
            out, cached = request.generation, int(state.cached[slot])
            pending = chain.token[slot, : state.length[slot] - cached].tolist()
            stored = scheduler.runner.cache.layers[0][pages[slot]].flatten()
            assert stored[:cached].tolist() + pending == request.prompt + out.token_ids
            assert out.commits[-1].accepted <= out.commits[-1].offered
            assert len(pending) == 1 + out.commits[-1].trusted <= (1 if mode.lossless else block_size)
    return [(request.generation.token_ids, request.generation.passes) for request in requests]


def plain(model, prompt, new_tokens=NEW_TOKENS):
    return paper.decode(model.predict, prompt, "ar", 1, MASK, new_tokens)[0]


def fused(**changes):
    return MODES["fused"].model_copy(update=changes)


prompt_batches = st.lists(st.lists(st.integers(0, MASK - 1), min_size=1, max_size=12), min_size=1, max_size=3)
accuracies, block_sizes = st.sampled_from([0.0, 0.6, 0.9, 1.0]), st.integers(2, 8)


@given(prompt_batches, accuracies, block_sizes, st.sampled_from(["ar", "conf", "spec", "hybrid"]), st.data())
def test_modes_follow_the_papers_rules(prompts, accuracy, block_size, name, data):
    model, mode = ToyModel(accuracy), MODES[name]
    rules = {"threshold": data.draw(st.sampled_from([0.0, 0.5, 0.9, 1.0]))} if not mode.lossless else {}
    if name == "hybrid":
        rules["min_run"] = data.draw(st.integers(1, block_size + 1))
    expected = [paper.decode(model.predict, prompt, name, block_size, MASK, NEW_TOKENS, **rules) for prompt in prompts]
    assert decode(model, prompts, mode.model_copy(update=rules), block_size) == expected


@given(prompt_batches, accuracies, block_sizes, st.integers(2, 24), st.sampled_from([None, 1, 3]), st.booleans())
def test_any_row_budget_gives_the_tokens_of_plain_decoding(prompts, accuracy, block_size, rows, lookahead, seconds):
    model = ToyModel(accuracy)
    outputs = decode(model, prompts, fused(rows=rows, lookahead=lookahead, second_choices=seconds), block_size)
    assert [tokens for tokens, _ in outputs] == [plain(model, prompt) for prompt in prompts]
    assert set(model.widths) == {rows}


@given(block_sizes)
def test_a_perfect_drafter_with_rows_enough_commits_a_block_a_pass(block_size):
    model = ToyModel(1.0)
    model.after = lambda seen, after=model.after: (after(seen)[0], 1.0)
    [(_, passes)] = decode(model, [[1, 2]], fused(rows=2 * block_size + 4), block_size)
    assert passes == 1 + -(-(NEW_TOKENS - 1) // block_size)


def test_more_rows_more_places_to_draft_from_and_second_choices_each_save_passes():
    modes = [
        MODES["spec"],
        fused(rows=16, lookahead=1, second_choices=False),
        fused(rows=16, second_choices=False),
        fused(rows=16),
        fused(rows=32),
    ]
    prompts = [[token] for token in range(8)]
    passes = [sum(count for _, count in decode(ToyModel(HONEST), prompts, mode, 8)) for mode in modes]
    assert passes == sorted(set(passes), reverse=True)


@pytest.mark.parametrize(
    ("mode", "block_size"),
    [
        *((mode, 8) for mode in MASK_MODES.values()),
        (fused(rows=13, lookahead=2), 5),
        (fused(rows=32, threshold=0.6), 8),
    ],
)
def test_the_compiled_step_does_what_the_numpy_one_does(mode, block_size):
    triton, prompts = pytest.importorskip("bitmtp.kernels.triton"), [[3, 4, 5], [6]] if ON_GPU else [[3, 4]]
    expected = decode(ToyModel(0.8), prompts, mode, block_size)
    assert decode(ToyModel(0.8, triton, DEVICE), prompts, mode, block_size) == expected


def served(model, prompts, caps, mode, size):
    scheduler, requests = scheduled(model, prompts, caps, mode, 4, size)
    while not all(request.finished for request in requests):
        scheduler.step()
    return [request.generation for request in requests]


@given(
    st.lists(st.integers(1, 25), min_size=4, max_size=9),
    accuracies,
    st.integers(1, 4),
    st.sampled_from(list(MASK_MODES)),
)
def test_a_refilled_batch_gives_each_prompt_what_it_gets_alone(caps, accuracy, size, name):
    model, prompts = ToyModel(accuracy), [[index] * (1 + cap % 7) for index, cap in enumerate(caps)]
    batched, alone = (served(model, prompts, caps, MODES[name], slots) for slots in (size, 1))
    assert [out.token_ids for out in batched] == [out.token_ids for out in alone]
    assert [len(out.token_ids) for out in batched] == caps


def test_a_finished_batch_slot_is_refilled_at_once():
    model = ToyModel(1.0)
    served(model, [[1]] * 6, [30, 6, 6, 6, 6, 6], MODES["ar"], 2)
    assert len(model.widths) == 30


def test_failing_drafts_are_rested_and_tried_again():
    model, mode = ToyModel(0.0), fused(rows=8, second_choices=False)
    [out] = served(model, [[1]], [120], mode, 1)
    assert out.token_ids == plain(model, [1], 120)
    assert 8 in model.widths[-70:] and model.widths.count(8) <= 120 / 5
    good = ToyModel(0.9)
    served(good, [[1]], [120], mode, 1)
    assert set(good.widths) == {8}


@pytest.mark.parametrize(("sequences", "on_gpu", "rests"), [(32, True, False), (1, False, False), (32, False, True)])
def test_a_draft_a_pass_does_not_pay_for_a_wide_batch_on_a_cpu(sequences, on_gpu, rests):
    backoff, rested = Backoff("masks", CostModel(on_gpu, 10**9)), False
    for _ in range(10):
        backoff.record(sequences, 4, offered=3 * sequences, accepted=sequences)
        rested |= backoff.cooling_down
    assert rested == rests


@pytest.mark.parametrize(("parameters", "rests"), [(27e6, False), (1.7e9, True)])
def test_a_draft_a_pass_pays_for_eight_rows_on_a_cpu_only_in_a_small_model(parameters, rests):
    backoff = Backoff("masks", CostModel(False, parameters))
    for _ in range(6):
        backoff.record(1, 8, offered=4, accepted=1)
    assert backoff.cooling_down == rests


@pytest.mark.parametrize(("ternary", "largest_batch"), [(True, 1), (False, 5)])
def test_a_cpu_batch_runs_a_drafter_only_where_that_pays(ternary, largest_batch):
    costs = CostModel(False, 135_000_000, ternary)
    assert max(size for size in range(1, 33) if costs.default_rows(size, "drafter") > 1) == largest_batch


def test_masks_that_are_never_sure_enough_to_offer_a_draft_are_seldom_tried():
    backoff, tries = Backoff("masks", CostModel(True, 10**9)), []
    for index in range(128):
        tries += [index] * (wide := not backoff.cooling_down)
        backoff.record(1, 16 if wide else 1, offered=0, accepted=0)
    assert tries == [*range(17), 33, 34, 35, 68, 69, 70]


def test_a_drafter_that_is_always_wrong_is_seldom_tried():
    backoff, tries = Backoff("drafter", CostModel(True, 10**9)), []
    for index in range(256):
        tries += [index] * (wide := not backoff.cooling_down)
        backoff.record(1, 16 if wide else 1, offered=5 * wide, accepted=0)
    assert tries == [0, 1, 2, 19, 52, 117, 182, 247]


@pytest.mark.parametrize("source", ["masks", "copies", "drafter"])
@pytest.mark.parametrize(("on_gpu", "size"), [(True, 2), (True, 8), (True, 32), (True, 64), (False, 2), (False, 4)])
def test_a_batch_whose_drafts_all_fail_loses_little(source, on_gpu, size):
    costs = CostModel(on_gpu, 10**9)
    backoff, rows, lost = Backoff(source, costs), costs.default_rows(size, source), 0
    for _ in range(1000):
        width = 1 if backoff.cooling_down else rows
        lost += backoff.price(size, width) * (width > 1)
        backoff.record(size, width, offered=size * (width - 1), accepted=0)
    assert lost < 15


def test_the_manuals_new_mode_trusts_drafts_and_drafts_while_it_verifies():
    manual = (ROOT / "docs/step.md").read_text()
    mode = Mode(**yaml.safe_load(manual.split("```yaml")[1].split("```")[0]), rows=16)
    model = ToyModel(HONEST)  # so the drafts that pass the threshold are right
    [(tokens, passes)] = decode(model, [[1]], mode, 8)
    assert tokens == plain(model, [1]) and passes < decode(model, [[1]], MODES["spec"], 8)[0][1]


def test_hybrid_has_the_papers_minimum_runs():
    assert [MODES["hybrid"].shortest_trusted_run(size) for size in (4, 8)] == [3, 6]
