"""A run's model folder is fit to publish as it is."""

import re
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from bitmtp import Engine
from bitmtp.files import read_json
from tests.checkpoints import bonsai, network, save
from tests.helpers import DRAFTER, edit_json, files_under, questions, quick, train, write_records
from tests.training.processes import SIX_STEPS, interrupted

SECRET = "hush"


def figures(card):
    """The last column of its table."""
    return dict(re.findall(r"(?m)^\| (\w+) .* ([\d.]+) \|$", card.partition("|--")[2]))


@pytest.mark.parametrize("name", ["run", "drafter_run"])
def test_a_published_folder_opens_as_its_card_says(name, request, hub, capsys):
    run = request.getfixturevalue(name)
    card, metrics = ModelCard.load(run / "model/README.md"), read_json(run / "run.json")["metrics"]
    assert card.data.pipeline_tag == "text-generation" and card.data.base_model is None
    found = figures(card.text)
    assert "tokens_per_pass" in found and found == {key: f"{metrics[f'val/{key}']:.3f}" for key in found}
    hub.push("some/model", *(run / "model").iterdir())
    capsys.readouterr()
    exec(re.search(r"(?s)```python\n(.*?)```", card.text)[1].replace("MODEL", "some/model"), published := {})
    ours, theirs = (engine.generate(questions(1)[0]) for engine in (Engine.from_pretrained(run), published["engine"]))
    assert ours.token_ids == theirs.token_ids and ours.commits == theirs.commits and capsys.readouterr().out


def test_a_card_names_what_came_from_the_hub_through_later_runs(hub):
    bonsai(Path("release"))
    commit = hub.push("some/model", *Path("release").iterdir())
    hub.push("some/chats", write_records("train.jsonl"))
    first = quick("model.path=some/model", "data.path=some/chats", "objective=sft", "trainer.max_steps=1", "out=first")
    card = ModelCard.load(first / "model/README.md")
    assert (card.data.base_model, card.data.datasets, card.data.tags) == ("some/model", ["some/chats"], ["ternary"])
    assert f"from some/model (commit {commit[:7]})" in card.text and "None were measured" in card.text

    name = "<b>*x*</b> [a](b)"
    second = quick("model.path=first", f"objective.name='{name}'", "trainer.max_steps=1", "out=second")
    card = ModelCard.load(second / "model/README.md")
    assert (card.data.base_model, card.data.datasets) == ("some/model", None) and "derives from" in card.text
    assert "<li>Objective: &lt;b&gt;*x*&lt;/b&gt; [a](b), " in MarkdownIt().render(card.text)


@pytest.mark.parametrize(
    "objective", [("objective=sft",), (*DRAFTER, "objective.regenerate=2")], ids=["sft", "drafter"]
)
def test_nothing_local_gets_into_the_folders(objective, tmp_path):
    start = save(network("llama"), tmp_path / SECRET / "start")
    edit_json(start / "config.json", _name_or_path=str(start))
    edit_json(start / "tokenizer_config.json", name_or_path=str(start), tokenizer_file=f"{start}/tokenizer.json")
    for name in ("credentials.json", "train_config.json", "optimizer.safetensors"):
        (start / name).write_text(f'"{SECRET}"')
    data = f"data.path={write_records(tmp_path / SECRET / f'{SECRET}.jsonl', 8)}", "data.validation=0.3"
    options = "callbacks=best_model", "trainer.max_steps=1", f"+objective.options.key={SECRET}"
    run = train(f"model.path={start}", *objective, *data, *options, "device=cpu", f"out={tmp_path / SECRET / 'run'}")
    for folder in ("model", "best"):
        assert "from local files" in (run / folder / "README.md").read_text()
        assert not [path.name for path, content in files_under(run / folder).items() if SECRET.encode() in content]


def test_a_card_follows_its_weights_until_the_user_edits_it():
    write_records()
    options = "data.validation=0.1", "trainer.validate_every=3", "callbacks=best_model", "out=run"
    interrupted(*options)
    card = Path("run/model/README.md").read_text()
    assert "Steps: 4 of 6" in card and "step 3 |" in card and "before this model's step 4" in card
    assert "Steps: 3 of 6" in Path("run/best/README.md").read_text()
    Path("run/model/README.md").write_text(edited := card.replace("ternary", "fine"))
    train(*SIX_STEPS, *options)
    assert Path("run/model/README.md").read_text() == edited
    assert "Steps: 6 of 6" in Path("run/best/README.md").read_text()
