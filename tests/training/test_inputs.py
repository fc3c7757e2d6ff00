"""What a run reads: it is pinned or hashed, and what cannot work is refused before the long work."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from bitmtp import BitMTPError, Engine
from bitmtp.files import read_json, write_json
from bitmtp.training import resources
from bitmtp.training.checkpoints import read_progress
from tests.checkpoints import bonsai, edit_tensors
from tests.helpers import edit_json, files_under, logged, quick, train, train_settings, write_records
from tests.training.processes import SIX_STEPS, interrupted, same_weights, was_resumed

RUN = Path("run")


@pytest.fixture(autouse=True)
def records(seeded_and_elsewhere):
    write_records()


def as_format_2(run):
    """Which recorded no commits, and nothing of the starting model."""
    record = read_json(run / "run.json")
    kept = {key: record[key] for key in ("finished", "steps", "learning_rate", "examples", "data_version", "settings")}
    write_json(run / "run.json", kept | {"format_version": 2})


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("change", ["weights", "config"])
def test_a_run_whose_starting_model_was_replaced_is_refused(change, old):
    bonsai(Path("start"))
    options = "model.path=start", "objective=distill", "objective.regenerate=0", "out=run"
    options += (f"data.path={Path.cwd()}/records.jsonl",)
    interrupted(*options)
    if old:
        as_format_2(RUN)
    before = files_under(RUN)
    if change == "weights":
        bonsai(Path("start"))
    else:
        edit_json(Path("start/config.json"), rms_norm_eps=0.1)
    with pytest.raises(BitMTPError, match="cannot resume run: its starting model"):
        train(*SIX_STEPS, *options)
    assert files_under(RUN) == before


@pytest.mark.parametrize("old", [False, True])
def test_a_run_needs_no_latents_but_its_own_to_resume(run, old):
    shutil.copytree(run, "start")
    whole = train(*SIX_STEPS, "model.path=start", "out=unbroken")
    interrupted("model.path=start", "out=run")
    if old:
        as_format_2(RUN)
    Path("start/resume.ckpt").unlink()
    assert same_weights(train(*SIX_STEPS, "model.path=start", "out=run"), whole)


@pytest.mark.parametrize("model", ["a release", "another run's"])
def test_a_neighbouring_checkpoint_of_other_weights_gives_no_latents(run, model, log):
    other = quick(f"model.path={run}", "trainer.max_steps=1", "out=other")
    shutil.rmtree(other / "model")
    bonsai(other / "model") if model == "a release" else shutil.copytree(run / "model", other / "model")
    start = Engine.from_pretrained(other / "model").logits([5, 6, 7])
    copy = quick("model.path=other/model", "trainer.max_steps=0", "out=run")
    assert torch.equal(Engine.from_pretrained(copy).logits([5, 6, 7]), start)
    assert model == "a release" or "its latents are not used" in log()


@pytest.mark.parametrize("place", [0.2, 0.9])
def test_zeroed_bytes_in_a_checkpoint_are_refused(place):
    interrupted("out=run")
    with (RUN / "resume.ckpt").open("r+b") as file:
        file.seek(int(place * file.seek(0, 2)))
        file.write(bytes(64))
    for options in (["out=run"], ["model.path=run", "out=next"]):
        with pytest.raises(BitMTPError, match=r"resume\.ckpt is damaged"):
            train(*SIX_STEPS, *options)


@pytest.mark.parametrize("old", [False, True])
def test_new_commits_on_the_hub_do_not_disturb_a_run(hub, old):
    def push(records):
        bonsai(Path("release"))
        return hub.push("some/model", *Path("release").iterdir()), hub.push(
            "some/chats", write_records("train.jsonl", records)
        )

    options, (model, data) = ("model.path=some/model", "data.path=some/chats"), push(20)
    whole = train(*SIX_STEPS, *options, "out=unbroken")
    interrupted(*options)
    (run,) = Path("runs/train").iterdir()
    if old:
        as_format_2(run)
    push(30)
    assert read_json(train(*SIX_STEPS, *options, "trainer.max_steps=0", "out=newer") / "run.json")["examples"] == 30
    train(*SIX_STEPS, *options)
    assert read_progress(run).step == 6 and same_weights(run, whole) and was_resumed(run)
    record = read_json(run / "run.json")
    assert (record["model_commit"], record["data_commits"]) == (model, [data])


def test_a_model_that_cannot_fit_is_refused_before_its_weights_or_data_are_fetched(hub, monkeypatch):
    Path("model.safetensors").write_text("Gigabytes.")
    write_json(Path("config.json"), train_settings("model=bonsai-8b").model.shape)
    hub.push("some/model", "config.json", "model.safetensors")
    hub.push("some/chats", write_records("train.jsonl"))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=64e9))
    with pytest.raises(BitMTPError, match=r"8,189M parameters needs at least 1\d\d\.\d GB, and this machine has 64\.0"):
        train("model.path=some/model", "data.path=some/chats", "device=cpu")
    assert hub.fetched == ["config.json"] and not Path("runs").exists()


@pytest.mark.parametrize(
    ("overrides", "gigabytes", "remedy"),
    [
        ("model=bonsai-1.7b", 25, "trainer=fsdp on 3 such GPUs"),
        ("model=bonsai-4b objective=distill", 84, "objective.hold=0"),
        ("model=bonsai-8b", 84, "trainer=fsdp on 3 such GPUs"),
        ("model=bonsai-1.7b", 42, None),
        ("model=bonsai-4b", 84, None),  # measured to fit
        ("model=small", 4, None),
    ],
)
def test_the_remedy_for_a_small_card_would_fit(monkeypatch, overrides, gigabytes, remedy):
    def require(*more, ranks=1):
        settings = train_settings(*overrides.split(), *more)
        resources.require_memory(
            settings, resources.Architecture.from_dict(settings.model.shape), torch.device("cuda"), ranks
        )

    monkeypatch.setattr(resources, "memory_limit", lambda device: gigabytes * 1e9)
    if remedy:
        with pytest.raises(BitMTPError, match=f"What would fit: .*{re.escape(remedy)}"):
            require()
    require(*(remedy or "").split()[:1], ranks=3)


def test_a_remedy_counts_the_shards_that_a_run_already_has(monkeypatch):
    settings = train_settings("model=bonsai-8b", "objective=distill", "trainer=fsdp")
    architecture = resources.Architecture.from_dict(settings.model.shape)
    monkeypatch.setattr(resources, "memory_limit", lambda device: 90e9)
    with pytest.raises(BitMTPError, match=r"What would fit: objective\.hold=0"):
        resources.require_memory(settings, architecture, torch.device("cuda"), 2)


def test_a_disk_that_cannot_hold_two_checkpoints_is_refused(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=20 * 510_000))  # bytes for each parameter
    with pytest.raises(BitMTPError, match=r"checkpoints need .*trainer\.keep_latents=false"):
        train(*SIX_STEPS, "out=run")
    assert not RUN.exists()
    assert read_json(train(*SIX_STEPS, "trainer.keep_latents=false", "out=run") / "run.json")["finished"]


def test_a_damaged_tensor_is_refused_before_the_data_is_read():
    bonsai(Path("release"))
    edit_tensors(Path("release"), lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][-1].uniform_())
    Path("broken.jsonl").write_text("{")
    with pytest.raises(BitMTPError, match="off the ternary grid"):
        train("model.path=release", "data.path=broken.jsonl")


def test_a_release_that_is_passed_off_as_latents_still_flips():
    bonsai(Path("release"))
    run = quick("model.path=release", "model.weights=latent", "trainer.max_steps=5", "out=run")
    assert logged(run, "flip_rate")[0]["flip_rate"] > 0


def test_a_run_says_that_it_rounds_a_float_model_and_what_that_cost(run, log):
    """A trained model's latents serve as a float model that knows the task."""
    shutil.copytree(run / "model", "float")
    latents = read_progress(run).latents
    edit_tensors(Path("float"), lambda tensors: tensors.update({name: latents[name].clone() for name in tensors}))
    options = "model.path=float", "model.weights=float", "model.quantization.rule=absmax", "objective=distill"
    quick(
        *options,
        "objective.regenerate=0",
        "trainer.max_steps=1",
        f"data.path={write_records('more.jsonl', 64)}",
        "out=run",
    )
    said = log()
    assert "rounds it to ternary weights" in said and re.search(r"held out +original +step 0 +step 1\n", said)
    assert said.splitlines()[-1].startswith("Warning: this model is worse than the original")
    quick("model.path=float", "model.weights=float", "trainer.max_steps=0", "out=unchecked")
    assert "nothing was held out" in log().splitlines()[-1]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"text": "Once upon a time."}, "it gives 25 examples, not 24"),
        ({"question": "When?", "context": "In 1902.", "answer": "1902"}, "1 prompts are joined by their context"),
    ],
)
def test_an_old_run_whose_data_is_now_read_otherwise_is_refused(record, cause):
    with Path("records.jsonl").open("a") as file:
        print(json.dumps(record), file=file)
    options = f"data.path={Path.cwd()}/records.jsonl", "out=run"
    interrupted(*options)
    as_format_2(RUN)
    edit_json(RUN / "run.json", examples=24 + ("text" not in record))  # as that release counted them
    with pytest.raises(BitMTPError, match=f"cannot resume run: the release that began it .*now {cause}"):
        train(*SIX_STEPS, *options)


def test_distilling_keeps_plain_text_and_the_model_remembers_thinking(run, log):
    Path("book.txt").write_text("Ada has 12 plums. " * 40)
    options = f"model.path={run}", "objective=distill", "model.thinking=true", "data.max_length=32"
    model = quick(*options, "data.path=book.txt", "trainer.max_steps=1", "out=run")
    assert "The starting model wrote 0 replies" in log() and Engine.from_pretrained(model).chat.thinking is True
