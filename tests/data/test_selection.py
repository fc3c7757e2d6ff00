"""Which records are sampled, and which are held out."""

import json
import os
import re
import signal
from pathlib import Path

import pytest

from bitmtp import BitMTPError
from bitmtp.data import examples as tokenising
from bitmtp.data.held_out import held_out_count, split
from bitmtp.data.preview import marked
from bitmtp.data.records import open_records
from bitmtp.files import read_json
from tests.helpers import small_chat, train, train_settings

CHAT = small_chat()


def write(numbers, path="train.jsonl"):
    Path(path).write_text("".join(json.dumps({"question": "Which?", "answer": n}) + "\n" for n in numbers))
    return path


def answers(examples, chat=CHAT):
    return [int(*re.findall(r"⟦(\d+)", marked(examples, index, chat))) for index in range(len(examples.table))]


def tokenised(numbers, chat=CHAT):
    (corpus,) = train_settings(f"data.path={write(numbers)}").data.corpora()
    return tokenising.tokenize(open_records(corpus), chat, 100)


@pytest.mark.parametrize("path", ["some/numbers", "train.jsonl"])
def test_a_limit_takes_a_seeded_sample_of_a_corpus_that_is_grouped_by_source(hub, path, monkeypatch):
    hub.push("some/numbers", write(range(400)))
    tokenize, drawn = tokenising.tokenize, []

    def watched(records, chat, *options):
        drawn.append(answers(found := tokenize(records, chat, *options), chat))
        return found

    monkeypatch.setattr("bitmtp.training.prepare.tokenize", watched)
    for seed in (0, 0, 1):
        train(f"data.path={path}", "data.limit=40", f"seed={seed}", "dry_run=true")
    assert {number // 100 for number in drawn[0]} == {0, 1, 2, 3} and len(set(drawn[0])) == 40
    assert drawn[0] == drawn[1] != drawn[2]


def test_no_copy_of_a_held_out_example_is_trained_on_whatever_the_order_or_tokenizer():
    training, held_out = split(tokenised([*range(50), *range(50)]), 10)
    assert len(set(answers(held_out))) == 10 and sorted(answers(training) + 2 * answers(held_out)) == sorted(
        2 * [*range(50)]
    )
    other = small_chat(400)
    assert answers(split(tokenised(range(49, -1, -1), other), 10)[1], other) == answers(held_out)


@pytest.mark.parametrize(
    ("setting", "numbers", "count"),
    [("auto", [*range(63)] * 2, 0), ("auto", range(64), 4), ("auto", range(500), 10), ("0.01", range(9), 1),
     ("0.25", range(80), 20), ("null", range(80), 0), ("other.jsonl", range(80), 0)],
)  # fmt: skip
def test_how_many_are_held_out(setting, numbers, count):
    assert held_out_count(train_settings(f"data.validation={setting}").data, tokenised(numbers)) == count


def test_a_validation_file_is_read_whole_and_checked_against_the_training_data(log):
    files = f"data.path={write(range(70))}", f"data.validation={write(range(68, 148), 'other.jsonl')}"
    run = train(*files, "data.limit=70", "trainer.max_steps=0", "out=run")
    assert "2 of the 80 examples in other.jsonl are in the training data too" in log()
    assert read_json(run / "run.json")["examples"] == 70


@pytest.fixture
def two_workers_or_a_failure(monkeypatch):
    monkeypatch.setattr(tokenising, "BATCH", 3)
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    monkeypatch.setattr("torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.2)  # a busy worker's time to finish
    earlier = [signal.signal(signal.SIGALRM, lambda *_: pytest.fail("it hangs")), signal.getsignal(signal.SIGTERM)]
    signal.alarm(20)
    yield
    signal.alarm(0)
    for number, handler in zip((signal.SIGALRM, signal.SIGTERM), earlier, strict=True):
        signal.signal(number, handler)


@pytest.mark.parametrize("under_submitit", [False, True])
def test_tokenising_fails_with_the_cause_if_a_worker_dies(two_workers_or_a_failure, monkeypatch, under_submitit):
    def encode(self, batch):
        return os.kill(os.getpid(), signal.SIGKILL) if batch[0][0] > 1 else signal.pause()

    if under_submitit:
        signal.signal(signal.SIGTERM, lambda *_: None)
    monkeypatch.setattr(tokenising.Encoder, "__call__", encode)
    with pytest.raises(BitMTPError, match="a worker process died while tokenising"):
        tokenised(range(41))


def test_tokenising_ends_where_sigterm_is_ignored(two_workers_or_a_failure):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    assert answers(tokenised(range(42))) == list(range(42))
