"""Continuous batching, the paged KV cache and the prefix cache: no request is affected by another."""

import gc
import random
import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bitmtp import BitMTPError, Engine, Request, Sampling
from bitmtp.engine.kv_cache import PagePool
from bitmtp.engine.modes import Mode
from bitmtp.engine.runner import Runner
from bitmtp.kernels.operands import PAGE
from tests.checkpoints import VOCABULARY, bonsai
from tests.helpers import DEVICES, ON_GPU, questions

SAMPLINGS = [
    Sampling(),
    Sampling(),
    Sampling(temperature=1.2),
    Sampling(temperature=2, top_k=5),
    Sampling(temperature=2, top_p=0.8),
]


def with_pages(folder, device, pages, **options):
    page_bytes = Engine.from_pretrained(folder, device, **options).runner.page_bytes
    return Engine.from_pretrained(folder, device, cache_gb=(pages + 0.5) * page_bytes / 1e9, **options)


def alone(engine, request, mode):
    """Without the prefix cache."""
    engine.scheduler.cache.clear()
    return next(engine.as_completed([request], mode, batch_size=1))[1]


def random_requests(rng, engine, count):
    prefixes = [rng.choices(range(3, 400), k=length) for length in (0, 0, 64, 150)]
    endings = [[5], *(engine.encode(question) for question in questions(8))]
    for _ in range(count):
        prompt = rng.choice(prefixes) + rng.choice(endings)
        settings = rng.randint(1, 24), rng.choice([None, "="]), rng.randrange(99), rng.choice(SAMPLINGS)
        yield Request(prompt, *settings, logprobs=rng.choice([None, None, None, 2]))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(6 if ON_GPU else 2))
def test_random_arrivals_and_aborts_in_a_tiny_cache_change_no_token(drafter_run, device, seed, monkeypatch):
    monkeypatch.setattr("bitmtp.engine.kv_cache.FIRST_SLOTS", PAGE)  # so that it also grows under running requests
    monkeypatch.setattr("bitmtp.engine.runner.MAX_PREFILL_ROWS", {device: [96, 256][seed % 2]})
    rng, pages = random.Random(seed), [12, 60][seed % 2]
    engine, states, aborted = with_pages(drafter_run, device, pages), [], set()
    scheduler = engine.scheduler
    choices = ["tree", Mode(name="tree", source="drafter", rows=4), "ar", "lookup", "fused", "spec"]
    modes = [rng.choice(choices) for _ in range(120 if device == "cuda" else 30)]
    requests = list(random_requests(rng, engine, len(modes)))
    for request, mode in zip(requests, modes, strict=True):
        states.append(engine.prepare(request, mode, batch_size=rng.choice([4, 4, 20])))
        scheduler.add(states[-1])
        for _ in range(rng.choice([0, 0, 0, 1, 2, 9])):
            scheduler.step()
            assert scheduler.cache.pool.in_use == len({page for state in scheduler.admitted for page in state.pages})
        if rng.random() < 0.2 and not (victim := rng.choice(states[-4:])).finished:
            scheduler.abort(victim)
            aborted.add(victim)
    while not all(state.finished for state in states):
        scheduler.step()
    pool = scheduler.cache.pool
    assert pool.in_use == 0 and pool.size <= 1 + pages and len(set(pool.allocate(pool.size - 1))) == pool.size - 1

    monkeypatch.undo()
    roomy = Engine.from_pretrained(drafter_run, device)
    for request, state in zip(requests, states, strict=True):
        out, expected = state.generation, alone(roomy, request, "ar")
        end = len(out.token_ids) if state in aborted else None
        assert state.error is None and out.token_ids == expected.token_ids[:end]
        assert out.logprobs == (None if request.logprobs is None else expected.logprobs[:end])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [{}, {"int8_activations": False}, {"weights": "float"}])
def test_prefill_has_the_same_bits_whatever_its_neighbours_chunks_and_cached_prefix(tmp_path, device, options):
    bonsai(tmp_path)
    engine, rng = Engine.from_pretrained(tmp_path, device, **options), random.Random(0)
    text, others = rng.choices(range(VOCABULARY), k=210), [rng.choices(range(VOCABULARY), k=n) for n in (7, 300, 61)]
    expected = engine.likelihoods([(text[:200], text[200:])])
    for most_rows in (64, 96, 512):
        engine.scheduler.cache.clear()
        engine.runner.max_prefill_rows = most_rows
        pairs = [*((other[:1], other[1:]) for other in others), (text[:130], [1]), (text[:200], text[200:])]
        assert engine.likelihoods(pairs)[-1:] == expected


def test_a_shared_prefix_is_prefilled_once_and_prompts_share_a_pass(run, monkeypatch):
    engine, passes, prefill = Engine.from_pretrained(run), [], Runner.prefill
    monkeypatch.setattr(Runner, "prefill", lambda *given: passes.append(given[1]) or prefill(*given))
    for ending in (5, 6):
        engine.generate_many([[7] * 3 * PAGE + [ending, index, 9] for index in range(4)], max_new_tokens=2)
    assert [[chunk.end - chunk.start for chunk in chunks] for chunks in passes] == [[3 * PAGE + 3, 3, 3, 3], [3] * 4]


def test_a_long_prompt_does_not_stall_a_running_request(run):
    engine = Engine.from_pretrained(run)
    engine.runner.max_prefill_rows = PAGE
    running, long = engine.prepare(Request(questions(1)[0]), "ar"), engine.prepare(Request([7] * 1000))
    engine.scheduler.add(running)
    engine.scheduler.step()
    engine.scheduler.add(long)
    while long.prefilled < len(long.prompt):
        engine.scheduler.step()
    assert running.generation.passes >= 3


def test_a_request_is_refused_only_if_it_would_not_fit_alone(run):
    engine = with_pages(run, None, 2)
    assert [out.finish_reason for out in engine.generate_many([[5] * 124, [6] * 124], "ar", 3)] == ["length"] * 2
    with pytest.raises(BitMTPError, match="needs 192 slots of KV cache, and there is room for 128"):
        engine.generate([5] * 125, "ar", 3)


def test_an_aborted_request_leaves_a_queue_that_is_blocked(run):
    engine = Engine.from_pretrained(run)
    running, blocked, aborted = (engine.prepare(Request([5, 6], 50), "ar", batch_size=1) for _ in range(3))
    for request in (running, blocked, aborted):
        engine.scheduler.add(request)
    engine.scheduler.abort(aborted)
    engine.scheduler.step()
    assert aborted.finished and list(engine.scheduler.waiting) == [blocked]


def test_requests_leave_nothing_behind(run):
    engine, rng = Engine.from_pretrained(run), random.Random(0)

    def memory_after_a_round():
        engine.generate_many([rng.choices(range(3, 400), k=70) for _ in range(64)], "ar", 2)
        gc.collect()
        return (
            tracemalloc.get_traced_memory()[0],
            engine.scheduler.cache.pool.size,
            ON_GPU and torch.cuda.memory_allocated(),
        )

    tracemalloc.start()
    try:
        *_, before, _, after = [memory_after_a_round() for _ in range(5)]
    finally:
        tracemalloc.stop()
    assert after[0] - before[0] < 128 * 200 and after[1:] == before[1:]  # one request's state takes over 2,000 bytes


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 4), st.booleans()), max_size=40))
def test_a_cached_page_always_holds_what_its_hash_says(actions):
    pool, content, held = PagePool(9), {}, []
    for text, length, release_first in actions:
        if release_first and held:
            pool.release(held.pop(0))
        hashes = [bytes([text, page]) for page in range(length)]
        prefix = pool.cached_prefix(hashes[:-1])
        assert [content[page] for page in prefix] == hashes[: len(prefix)]
        used = {page for pages in held for page in pages}
        pages = pool.allocate(length, prefix)
        assert (pages is None) == (len(used | set(prefix)) + length - len(prefix) > 8)
        if pages:
            assert not (used | {0}) & set(pages[len(prefix) :])
            content |= zip(pages, hashes, strict=True)
            pool.publish(pages, hashes)
            held.append(pages)
