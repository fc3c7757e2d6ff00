import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from bitmtp import BitMTPError, Engine, Request, Sampling
from bitmtp.engine.modes import Mode
from bitmtp.engine.runtime import Runtime
from tests.checkpoints import bonsai
from tests.helpers import DEVICES, questions


def assert_close(found, logits, tokens, count):
    """To the log-softmax of an oracle's logits, a row for each token."""
    assert [entry.token_id for entry in found] == tokens
    for entry, row in zip(found, logits.double().log_softmax(-1), strict=True):
        assert entry.logprob == pytest.approx(row[entry.token_id].item(), abs=1e-3)
        assert [value for _, value in entry.top] == pytest.approx(row.topk(count).values.tolist(), abs=1e-3)
        assert [value for _, value in entry.top] == pytest.approx([row[id_].item() for id_, _ in entry.top], abs=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(temperature=1.5, top_k=30)], ids=["greedy", "sampled"])
def test_logprobs_are_those_of_transformers_before_temperature_and_cuts(smollm2, device, sampling):
    engine = Engine.from_pretrained(smollm2, device, dtype="float32")
    prompt = engine.encode("One, two, three. One, two, three. One,")
    request = Request(prompt, 8, seed=1, sampling=sampling, logprobs=5, prompt_logprobs=3)
    _, out = next(engine.as_completed([request]))
    oracle = AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    logits = oracle(torch.tensor([prompt + out.token_ids[:-1]])).logits[0].detach()
    assert_close(out.prompt_logprobs, logits[: len(prompt) - 1], prompt[1:], 3)
    assert_close(out.logprobs, logits[len(prompt) - 1 :], out.token_ids, 5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("temperature", [0, 1.0])
def test_logprobs_are_the_same_in_every_lossless_mode_and_change_no_token(drafter_run, device, temperature):
    engine, prompts = Engine.from_pretrained(drafter_run, device), questions(4)
    options = {"max_new_tokens": 60, "stop": "=" if temperature else None, "temperature": temperature, "seed": 3}
    alone = [engine.generate(prompt, "ar", **options, logprobs=20) for prompt in prompts]
    for prompt, out in zip(prompts, alone, strict=True):
        plain = engine.generate(prompt, "ar", **options)
        assert plain.logprobs is None and [entry.token_id for entry in out.logprobs] == plain.token_ids
        if ended := out.eos_logprobs:
            assert ended.token_id in engine.chat.eos_ids
        assert bool(ended) == (out.decoded > len(out.token_ids))
        assert temperature or all(entry.top[0] == entry[:2] for entry in out.logprobs)
    assert temperature or any(out.eos_logprobs for out in alone)
    for mode in ("tree", Mode(name="tree", source="drafter", rows=4), "lookup", "fused", "spec"):
        outs = engine.generate_many(prompts, mode, **options, batch_size=3, logprobs=20)
        assert [(out.logprobs, out.eos_logprobs) for out in outs] == [(a.logprobs, a.eos_logprobs) for a in alone]
    on_host = Engine.from_pretrained(drafter_run, device, runtime=Runtime(device_step=False))
    stream = on_host.stream(prompts[0], "spec", **options, logprobs=2)
    assert "".join(stream) == alone[0].text
    assert stream.generation.logprobs == [entry._replace(top=entry.top[:2]) for entry in alone[0].logprobs]


@pytest.mark.parametrize("device", DEVICES)
def test_a_shortlisted_head_gives_whole_logprobs(tmp_path, device, monkeypatch):
    bonsai(tmp_path)
    whole = Engine.from_pretrained(tmp_path, device, weights="float").generate([5, 6, 7], "ar", 6, logprobs=4)
    monkeypatch.setattr("bitmtp.engine.transformer.SHORTLIST_FROM", 0)
    engine = Engine.from_pretrained(tmp_path, device, weights="float")
    assert engine.transformer.shortlist and engine.generate([5, 6, 7], "ar", 6, logprobs=4).logprobs == whole.logprobs


@pytest.mark.parametrize("device", DEVICES)
def test_a_prompts_logprobs_are_its_likelihoods_however_it_is_chunked(drafter_run, device):
    engine, rng = Engine.from_pretrained(drafter_run, device), random.Random(0)
    prompts = [rng.choices(range(3, 400), k=length) for length in (1, 2, 64, 65, 700)]
    plain = engine.generate_many(prompts, max_new_tokens=5)  # which also fills the prefix cache
    expected = engine.likelihoods([(prompt[:1], prompt[1:]) for prompt in prompts])
    for engine.runner.max_prefill_rows, new_tokens in (64, 0), (512, 5):
        outs = dict(engine.as_completed([Request(prompt, new_tokens, prompt_logprobs=0) for prompt in prompts]))
        for index, prompt in enumerate(prompts):
            found = outs[index].prompt_logprobs
            assert [(entry.token_id, entry.top) for entry in found] == [(token, []) for token in prompt[1:]]
            assert sum(entry.logprob for entry in found) == pytest.approx(expected[index][0], rel=1e-12)
            assert outs[index].token_ids == plain[index].token_ids[:new_tokens]
        assert engine.scheduler.cache.pool.in_use == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logprobs": 21}, "logprobs must be a whole number from 0 to 20, not 21"),
        ({"logprobs": "5"}, "logprobs must be a whole number"),
        ({"logprobs": 0, "decode": "hybrid"}, "for logprobs, use a lossless mode"),
    ],
)
def test_logprobs_that_cannot_be_given_are_refused(run, options, message):
    with pytest.raises(BitMTPError, match=message):
        Engine.from_pretrained(run).generate([5], **options)
