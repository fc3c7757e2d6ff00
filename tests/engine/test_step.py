"""Planning and acceptance, on a toy model whose every prediction depends on exactly what its row sees."""

import random
from types import SimpleNamespace

import torch
from hypothesis import given
from hypothesis import strategies as st

from bitmtp.engine.decoder import Decoder
from bitmtp.engine.modes import MODES, Mode
from bitmtp.kernels.reference import visible
from bitmtp.models.model import Drafting
from tests.engine import paper

MASK, NEW_TOKENS = 50, 40


class ToyModel:
    """Stands in for `Transformer`. Its cache holds the tokens themselves."""

    device = torch.device("cpu")
    kernels = SimpleNamespace(top_token=lambda pairs: (pairs[:, 0].long(), pairs[:, 1]))

    def __init__(self, draft_accuracy):
        self.draft_accuracy = draft_accuracy

    def after(self, seen):
        """The next token after real ones; after masks, a guess at what would follow."""
        real = [token for token in seen if token != MASK]
        for _ in range(len(seen) - len(real) + 1):
            real.append(hash(tuple(real)) % MASK)
        rng = random.Random(hash(tuple(seen)))
        right = seen[-1] != MASK or rng.random() < self.draft_accuracy
        return real[-1] if right else (real[-1] + 1) % MASK, rng.choice([0.25, 0.5, 0.75, 1.0, 1.0, 1.0])

    def predict(self, tokens):
        return [self.after(tokens[: end + 1]) for end in range(len(tokens))]

    def new_cache(self, batch, slots):
        return torch.full((batch, slots), -1)

    def forward(self, rows, cache, prefill=False):
        cache.scatter_(1, rows.slots, rows.tokens)

    def logits(self, rows, cache):
        self.forward(rows, cache)
        sees = visible(torch.arange(cache.shape[1]), *(x[..., None] for x in rows[1:]))
        seen = [stored[mask].tolist() for stored, masks in zip(cache, sees, strict=True) for mask in masks]
        assert [len(tokens) - 1 for tokens in seen] == rows.positions.flatten().tolist()
        return torch.tensor([self.after(tokens) for tokens in seen])


def decode(model, prompts, mode, block_size):
    """Each prompt's new tokens and passes. Checks the alignment of state and cache after every pass."""
    decoder = Decoder(model, Drafting(block_size=block_size, mask_token_id=MASK), len(prompts), 160, graphs=False)
    decoder.prepare(mode)
    decoder.prefill(prompts, [len(prompt) + NEW_TOKENS for prompt in prompts])
    outputs, passes, state = [[] for _ in prompts], [0] * len(prompts), decoder.state
    for commits in decoder.decode(mode):
        for row, (prompt, output, fresh) in enumerate(zip(prompts, outputs, commits, strict=True)):
            assert bool(fresh) == (len(output) < NEW_TOKENS)
            output += fresh
            passes[row] += bool(fresh)
            committed, cached = prompt + output, int(state.cached[row])
            pending = state.tokens[row, cached : state.length[row]].tolist()
            assert decoder.cache[row, :cached].tolist() + pending == committed
            assert 1 <= len(pending) <= (1 if mode.lossless else block_size)
        if all(len(output) == NEW_TOKENS for output in outputs):
            return list(zip(outputs, passes, strict=True))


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


@given(prompt_batches, accuracies, block_sizes, st.integers(0, 9))
def test_lossless_modes_give_the_tokens_of_plain_decoding(prompts, accuracy, block_size, lookahead):
    model = ToyModel(accuracy)
    outputs = decode(model, prompts, Mode(name="any", lookahead=lookahead), block_size)
    for prompt, (tokens, _) in zip(prompts, outputs, strict=True):
        assert tokens == paper.decode(model.predict, prompt, "ar", block_size, MASK, NEW_TOKENS)[0]


@given(block_sizes)
def test_a_perfect_drafter_with_a_block_on_every_row_commits_a_block_a_pass(block_size):
    [(_, passes)] = decode(ToyModel(1.0), [[1, 2]], Mode(name="any", lookahead=block_size), block_size)
    assert passes == 1 + -(-(NEW_TOKENS - 1) // block_size)


def test_hybrid_has_the_papers_minimum_runs():
    assert [MODES["hybrid"].shortest_trusted_run(size) for size in (4, 8)] == [3, 6]
