"""What the docs show, at small sizes. Local stand-ins replace whatever comes from the Hub."""

import csv
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from bitmtp.evaluation.settings import EvalSettings
from bitmtp.training.checkpoints import read_progress
from tests.evaluation.stand_ins import write_tasks
from tests.helpers import ROOT, config, train_settings, write_records

PAGES = [ROOT / "README.md", ROOT / "experiments/README.md", *sorted(ROOT.glob("docs/*.md"))]
PROGRAMS = {"train.py": "train", "eval.py": "evaluate"} | {
    f"bitmtp-{name}": name for name in ("generate", "export", "report", "score", "bench")
}
SMALL = {
    "train": ["trainer.max_steps=1", "trainer.batch_size=2", "data.limit=2", "logger=csv"],
    "evaluate": ["limit=1", "max_new_tokens=2", "data_dir=data", "logger=csv"],
    "generate": ["max_new_tokens=2"],
    "bench": ["model=tiny", "context=4"],
    "report": ["--no-wandb"],
}
ENDINGS = {"train": "Saved|dry run", "evaluate": "score", "generate": "\n", "score": "score", "bench": "tok/s"}
# These need a cluster, or lm-eval's own data, so only their settings are checked.
ELSEWHERE = re.compile("^torchrun|^srun|slurm|hellaswag|lm_eval|trainer=ddp")


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def commands(page):
    """Each line that calls one of our commands, with that command and its arguments."""
    for line in "".join(blocks(page, "bash")).replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        for at, word in enumerate(words):
            if word in PROGRAMS:
                yield line, PROGRAMS[word], words[at + 1 :]


def with_stand_ins(name, line, arguments):
    text = shlex.join(arguments).replace("HuggingFaceTB/smoltalk", "FILE").replace("data-dir DIR", "data-dir data")
    text = text.replace("DATA_DIR", "data").replace("task.limit=32", "task.limit=1 task.max_new_tokens=2")
    text = text.replace("'<' prompt.txt", "prompt=Once").replace("ar,conf,spec,hybrid,fused", "ar,fused")
    extra = list(SMALL.get(name, []))
    if name == "generate" and "prompt" not in text:  # a chat needs a terminal
        extra += ["prompt=Once"]
    if name == "train" and "data.path" not in text:
        extra += ["data.path=FILE"]
    if name == "train" and re.search("bonsai|short|smollm2", line):
        extra += ["model.path=DIR"]
    if name == "train" and re.search("short|drafter", line):
        extra += ["objective.regenerate=2"]
    return shlex.split(text) + extra


@pytest.fixture
def stand_ins(run):
    shutil.copytree(run / "model", "DIR")
    Path("runs").mkdir()
    Path("runs/finished.txt").write_text(f"{run}\n")
    write_tasks()
    for name in ("FILE", "chats.jsonl"):
        write_records(name)
    with Path("faq.csv").open("w") as file:
        csv.writer(file).writerows([["title", "body"], ["Why?", "Because."]])


@pytest.mark.parametrize("page", [page for page in PAGES if any(commands(page))], ids=lambda page: page.name)
def test_commands(page, command, run, stand_ins, sandbox):
    for line, name, arguments in commands(page):
        if ELSEWHERE.search(line):
            plain = [word.partition(",")[0] for word in arguments if word != "-m"]
            assert train_settings(*plain) if name == "train" else EvalSettings(**config("eval", *plain))
            continue
        for argument in arguments:  # the pages use one name for several folders
            if argument.startswith("out="):
                shutil.rmtree(argument.removeprefix("out="), ignore_errors=True)
        if "RUN/" in line and not Path("RUN").exists():
            shutil.copytree(run, "RUN")
        assert re.search(ENDINGS.get(name, "Wrote"), command(name, *with_stand_ins(name, line, arguments))), line


@pytest.mark.parametrize("page", ["README.md", "docs/decoding.md", "docs/batching.md"])
def test_python(page, run, capsys):
    Path("RUN").symlink_to(run)
    for block in blocks(ROOT / page, "python"):
        exec(block, {})
    assert capsys.readouterr().out.strip()


def test_a_mode_and_an_objective_of_ones_own(command, stand_ins, monkeypatch):
    for page, name in (("step", "decode/eager"), ("training", "objective/focal")):
        Path("configs", name).parent.mkdir(parents=True)
        Path("configs", f"{name}.yaml").write_text(*blocks(ROOT / f"docs/{page}.md", "yaml"))
    Path("focal.py").write_text(*blocks(ROOT / "docs/training.md", "python"))
    monkeypatch.setattr(sys, "path", [*sys.path])  # the command adds to it
    assert "eager (lossy)" in command("evaluate", "decode=eager", *SMALL["evaluate"])

    def moments(*options):
        command("train", "model.path=DIR", *SMALL["train"], *options, f"out=run{len(options)}")
        return read_progress(Path(f"run{len(options)}")).moments[0]["exp_avg"]

    plain = moments()
    assert not moments("objective=focal").equal(plain)
    assert moments("objective=focal", "objective.options.gamma=0").equal(plain)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_scripts_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.+)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]
    for script in re.findall(r"\b\w+\.sh\b", text):
        assert any(ROOT.glob(f"[es]*/{script}")), script
