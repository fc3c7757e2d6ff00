from collections import Counter

import pytest
from scipy.stats import chisquare
from transformers import TopKLogitsWarper, TopPLogitsWarper

from bitmtp import BitMTPError, Engine
from tests.helpers import DEVICES, questions

SETTINGS = [{"temperature": 1.0}, {"temperature": 2.0, "top_k": 6}, {"temperature": 1.5, "top_k": 40, "top_p": 0.8}]


@pytest.fixture(scope="module", params=DEVICES)
def engine(request, run):
    return Engine.from_pretrained(run / "model", request.param, dtype="float32", int8_activations=False)


def distribution(engine, ids, temperature, top_k=None, top_p=1.0):
    logits = engine.logits(ids)[-1:].cpu().double() / temperature
    return TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or logits.shape[1])(None, logits))[0].softmax(0)


@pytest.mark.parametrize("settings", SETTINGS)
def test_two_sampled_tokens_follow_the_models_joint_distribution(engine, settings):
    """The second token shows that the noise is fresh at each position."""
    prompt, draws = [9], 2000
    bare = Engine(engine.model, None, engine.device, "float32")  # without a tokenizer, EOS is a token like any other
    outs = bare.generate_many([prompt] * draws, "ar", 2, seed=range(draws), batch_size=250, **settings)
    counts, first = Counter(tuple(out.token_ids) for out in outs), distribution(engine, prompt, **settings)
    chances = {}
    for token in {pair[0] for pair in counts} | set(first.topk(20).indices.tolist()):
        joint = first[token] * distribution(engine, [*prompt, token], **settings)
        chances |= {(token, second): chance for second, chance in enumerate(joint.tolist())}
    assert all(chances[pair] > 0 for pair in counts)
    common = [pair for pair, chance in chances.items() if chance * draws >= 5]
    seen, expected = [counts[pair] for pair in common], [chances[pair] * draws for pair in common]
    assert len(common) >= 5
    assert chisquare([*seen, draws - sum(seen)], [*expected, draws - sum(expected) + 1e-9]).pvalue > 1e-3


@pytest.mark.parametrize("settings", [{"temperature": 0.7}, *SETTINGS[1:]])
def test_every_lossless_mode_and_batch_samples_the_same_tokens(engine, settings):
    prompts = questions(5)
    plain = [engine.generate(prompt, "ar", 40, seed=3, **settings) for prompt in prompts]
    for mode in ("ar", "spec", "fused"):
        for size in (1, 3):
            outs = engine.generate_many(prompts, mode, 40, seed=3, batch_size=size, **settings)
            assert [out.token_ids for out in outs] == [out.token_ids for out in plain]
    assert sum(out.passes for out in outs) < sum(out.passes for out in plain)


def test_unseeded_requests_differ_and_can_be_repeated(engine):
    outs = engine.generate_many(questions(1) * 4, max_new_tokens=20, temperature=3)
    assert len({out.text for out in outs}) == 4
    stream = engine.stream(questions(1)[0], max_new_tokens=20, temperature=3, seed=outs[2].seed)
    assert "".join(stream) == outs[2].text


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 1e-300, "top_p": 0.5}, {"temperature": 5, "top_k": 1}, {"temperature": 5, "top_p": 1e-9}],
)
def test_the_narrowest_settings_are_greedy(engine, settings):
    prompt = questions(1)[0]
    assert engine.generate(prompt, **settings).text == engine.generate(prompt).text


def test_lossy_modes_refuse_to_sample(engine):
    with pytest.raises(BitMTPError, match="hybrid is greedy only"):
        engine.generate("a", "hybrid", temperature=1)
