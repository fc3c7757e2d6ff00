"""Commands keep what they did not write, and run nothing that a results folder names."""

import shutil
from pathlib import Path

import pytest
import torch

from bitmtp import files
from bitmtp.files import read_json, remove_drafts, staged
from bitmtp.models import checkpoint
from bitmtp.models.source import locate
from tests.helpers import ROOT, edit_json, files_under


def write(path, text="mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@pytest.mark.parametrize("killed", [False, True])
def test_a_refreshed_folder_keeps_others_files(killed, monkeypatch):
    theirs = ["model/notes.md", "model/.cache/upload", "model/adapter.safetensors", "model/templates/mine"]
    theirs += [".model.backup/config.json", ".model.swp"]
    for name in [*theirs, "model/config.json"]:
        write(name)
    with monkeypatch.context() as patch:
        if killed:
            patch.setattr(files, "_remove_scratch", lambda *_: None)
        with staged(Path("model")) as draft:
            write(draft / "config.json", "new")
            (draft / "templates").mkdir()
    remove_drafts(Path("model").resolve())
    assert files_under(".") == dict.fromkeys(map(Path, theirs), b"mine") | {Path("model/config.json"): b"new"}


def test_a_users_file_with_one_of_our_names_is_kept(run):
    def save(source):
        opened = checkpoint.Checkpoint(locate(source))
        checkpoint.save_model(opened.model, opened.chat(), Path("model"), "grid", opened.files, torch.device("cpu"))
        return {path.name: content for path, content in files_under("model").items()}

    shutil.copytree(run / "model", "model")
    ours = save("model")
    assert ours.keys() == {path.name for path in (run / "model").iterdir()}
    for text in ("first", "second"):
        write("model/chat_template.jinja", text)
        found = save(run)
    assert found == ours | {"saved-1-chat_template.jinja.bak": b"first", "saved-2-chat_template.jinja.bak": b"second"}
    write("model/model.safetensors")
    assert save(run) == found | {"saved-1-model.safetensors.bak": b"mine"}


def test_an_export_fills_the_working_directory_in_place(command, run):
    before = Path().stat().st_ino
    command("export", f"model.path={run}", "out=.")
    assert Path.cwd().stat().st_ino == before and Path("packed.safetensors").is_file() and not list(Path().glob(".*"))


def test_a_folder_that_a_kill_left_aside_comes_back():
    write(".model.x/old/notes.md")
    write(".model.x/new/config.json")
    remove_drafts(Path("model"))
    assert files_under(".") == {Path("model/notes.md"): b"mine"}


@pytest.mark.parametrize(("out", "theirs"), [("packed", "packed/config.json"), ("model.gguf", "model.gguf")])
def test_an_export_keeps_what_appears_while_it_runs(command, run, monkeypatch, out, theirs):
    monkeypatch.setattr(checkpoint.ModelFolder, "licences", lambda _: write(theirs) or {})
    with pytest.raises(SystemExit, match="already holds"):
        command("export", f"model.path={run}", f"out={out}")
    assert files_under(".") == {Path(theirs): b"mine"}


@pytest.mark.parametrize("text", ['{"format_version": 1, "tests": 3}', "[]", "not JSON"])
def test_another_tools_report_is_not_replaced(command, text):
    shutil.copytree(ROOT / "tests/reporting/format_1", "sweep")
    write("out/report.json", text)
    with pytest.raises(SystemExit, match="already holds"):
        command("report", "sweep", "--out", "out", "--no-wandb")
    assert files_under("out") == {Path("out/report.json"): text.encode()}


def test_a_link_in_a_results_folder_is_not_written_through(command):
    shutil.copytree(ROOT / "tests/reporting/format_1", "sweep")
    write("sweep/report/report.json", '{"format_version": 1, "sweep": "sweep"}')
    write("notes.md")
    Path("sweep/report/table.md").symlink_to(Path.cwd() / "notes.md")
    command("report", "sweep", "--no-wandb")
    assert Path("notes.md").read_text() == "mine" and "|" in Path("sweep/report/table.md").read_text()


def test_scoring_runs_only_the_code_that_its_command_names(command, run, monkeypatch):
    command("evaluate", f"model.path={run}", "limit=1", "max_new_tokens=2", "score=false", "logger=csv", "out=e")
    write("own_task.py", "from bitmtp.evaluation.embedded import EmbeddedTask\nopen('ran', 'w').close()")
    monkeypatch.syspath_prepend(Path.cwd())
    record = read_json(path := Path("e/evaluation.json"))
    task_files = "/tasks/own.yaml", "gsm8k/../../own.yaml", "humaneval/humaneval.yaml"  # the last runs code as it loads
    for key, name in [("include_path", "tasks"), *(("yaml", file) for file in task_files)]:
        edit_json(path, protocol=record["protocol"] | {key: name})
        with pytest.raises(SystemExit, match=f"pass --trust={name}"):
            command("score", "e")
    edit_json(path, protocol=record["protocol"], task_kind="own_task.EmbeddedTask")
    with pytest.raises(SystemExit, match=r"pass --trust=own_task\.EmbeddedTask"):
        command("score", "e", "--trust", "another.Task")
    assert not Path("ran").exists()
    assert "on 1 items" in command("score", "e", "--trust", "own_task.EmbeddedTask") and Path("ran").exists()
