"""Reports that compare models: training runs, names, seeds, starting models and colours."""

import csv
import shutil
from pathlib import Path, PurePath
from statistics import fmean, stdev
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bitmtp.files import read_json
from bitmtp.reporting.formats import SCREEN_WIDTH
from bitmtp.reporting.names import Trained, name_runs
from bitmtp.reporting.page import render
from bitmtp.reporting.report import build_report
from bitmtp.reporting.training import find_runs
from tests.helpers import ROOT, edit_json, files_under, logged
from tests.reporting.made_up import evaluation, training, write_log


def built(*folders):
    return build_report([Path(folder) for folder in folders or ["sweep"]])


def rows_of(table):
    return [dict(zip(table.header, row, strict=True)) for row in table.rows]


def numbers(section=0):
    return rows_of(built().sections[section].numbers)


def legend(figure):
    [found] = figure.legends
    return {text.get_text(): handle for text, handle in zip(found.get_texts(), found.legend_handles, strict=True)}


@pytest.fixture
def no_plots(monkeypatch):
    for name in ("evaluation_plots", "training_plots"):
        monkeypatch.setattr(f"bitmtp.reporting.plots.{name}", lambda *_: {})


def test_real_runs_are_reported_in_files_the_page_and_wandb(command, run, drafter_run):
    printed = command("report", run, drafter_run, "--out", "out")
    with Path("out/training.csv").open() as file:
        rows = list(csv.DictReader(file))
    for row, folder in zip(rows, (run, drafter_run), strict=True):
        per_pass = read_json(folder / "run.json")["metrics"]["val/tokens_per_pass"]
        assert float(row["val/tokens_per_pass"]) == per_pass and f" {per_pass:.2f} " in printed
    [curves] = [found.curves for found in find_runs([run])]
    entries = logged(run, "val/draft_loss")
    assert curves["val/draft_loss"].T.tolist() == [[entry["step"], entry["val/draft_loss"]] for entry in entries]
    assert Path("out/report.html").read_text().count("<img") == 2
    [media], spec = Path("out/wandb").glob("offline-run-*/files/media"), Path("out/wandb_report.json").read_text()
    for key in ("training", "Held-out curves", "Training curves"):
        assert key in spec and list(media.glob(f"*/{key}_*"))


def test_seeds_are_pooled_without_the_runs_that_did_not_finish(no_plots):
    for job, (seed, loss) in enumerate([(0, 1.0), (1, 2.0), (2, 6.0), (3, 50.0)]):
        training(f"sweep/{job}", seed, loss, finished=job < 3, trainer__learning_rate=0.1)
    training("sweep/4", loss=4.0, finished=False, trainer__learning_rate=0.2)
    training("sweep/5", finished=False, trainer__learning_rate=9.0)
    write_log("sweep/5", 0, {0: 9.0})
    for job in (0, 5, 6):  # the first was resumed by hand, and the last never began
        Path(f"sweep/{job}.failed").write_text("not finite\n")
    [section] = built().sections
    assert section.table.rows == [
        ["learning_rate=0.1", "3 of 4", "6", f"3.000 ± {stdev([1, 2, 6]):.3f}"],
        ["learning_rate=0.2", "0 of 1", "3 of 6 †", "8.000"],
        ["learning_rate=9", "0 of 1", "0 of 6 †", "-"],
    ]
    assert "Not finished: sweep/3 at step 3, sweep/4 at step 3." in section.notes
    assert "Jobs 5, 6 failed, so their results are missing: not finite" in section.notes


def test_a_resumed_runs_curve_drops_the_steps_that_it_redid_and_a_half_written_line():
    training("run", finished=False)
    write_log("run", 0, {0: 9, 2: 8, 4: 7, 6: 6})
    write_log("run", 2, {4: 5, 6: 4})
    write_log("run", 10, {6: 3}, ending="8,0.")
    [found] = find_runs([Path("run")])
    assert found.curves["val/loss"].tolist() == [[0, 2, 4, 6], [9, 8, 5, 3]]


def test_runs_of_formats_1_and_2_are_read_unchanged_and_other_tools_records_passed_over(no_plots):
    for version in (1, 2):
        shutil.copytree(ROOT / f"tests/training/format_{version}", f"sweep/v{version}")
    edit_json(Path("sweep/v2/run.json"), finished=True, metrics={"loss": 2.5})
    Path("sweep/run.json").write_text('{"status": "COMPLETED"}')
    before = files_under("sweep")
    assert [row[1:] for row in built().sections[0].table.rows] == [["0 of 6 †", "-"], ["6", "2.500"]]
    assert files_under("sweep") == before


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda: edit_json(Path("sweep/run.json"), format_version=9), "upgrade BitMTP"),
        (lambda: edit_json(Path("sweep/run.json"), settings={}), "run.json is damaged"),
        (lambda: write_log("sweep", 0, {0: "x"}), "cannot read .*metrics.csv"),
        (lambda: Path("sweep/run.json").unlink(), "sweep holds no evaluation or training run"),
        (lambda: shutil.rmtree("sweep"), "sweep is not a folder"),
    ],
)
def test_what_cannot_be_reported_is_named(command, damage, cause):
    training("sweep")
    damage()
    with pytest.raises(SystemExit, match=cause):
        command("report", "sweep")
    assert not Path("sweep/report").exists()


def names(runs):
    trained = [Trained(PurePath(folder), training(folder, **changes)["training"]) for folder, changes in runs.items()]
    return [name for _, name in sorted(name_runs(trained).items())]


def test_runs_are_named_by_the_settings_that_differ():
    distill = {"objective__name": "distill", "objective__reach": True}
    assert names({"s/0": {}, "s/1": distill | {"objective__hold": 1}, "s/2": distill}) == [
        "objective=mtp", "objective=distill, hold=1", "objective=distill, hold=0",
    ]  # fmt: skip
    assert names({"start": {}, "s/0": {"data__limit": None}, "s/1": {}}) == [
        "start", "s [data.limit=null]", "s [data.limit=80]",
    ]  # fmt: skip
    drafter = {"objective__name": "drafter", "objective__drafter": {"layers": 3}, "trainer__epochs": 6}
    assert names({"s/0": {}, "s/1": drafter}) == ["objective=mtp", "objective=drafter"]
    assert names({"out/a": {}, "out/b": {"trainer__clip": 2}}) == ["out/a [clip=1]", "out/b [clip=2]"]
    # How a run was carried out keeps no seeds apart, and names runs only where nothing else does.
    assert names({"s/0": {}, "s/1": {"seed": 1, "trainer__strategy": "ddp"}}) == ["s", "s"]
    assert names({"s/0": {}, "s/1": {"trainer__strategy": "ddp"}}) == ["strategy=single", "strategy=ddp"]


@given(st.lists(st.tuples(*[st.integers(0, 1)] * 5), min_size=1, max_size=8))
def test_only_different_seeds_of_one_recipe_share_a_name(choices):
    runs = [
        Trained(
            PurePath(f"{'ab'[sweep]}/{job}"),
            {
                "seed": seed,
                "start_hash": start,
                "data_version": None,
                "settings": {"data.limit": limit, "callbacks.x": x},
            },
        )
        for job, (seed, start, limit, x, sweep) in enumerate(choices)
    ]
    found = name_runs(runs)
    for one in range(len(runs)):
        for other in range(one):
            if found[one] == found[other]:
                assert choices[one][0] != choices[other][0] and choices[one][1:3] == choices[other][1:3]


def test_evaluations_pool_the_seeds_of_training_and_share_its_names_and_colours():
    scores, speeds = [25.0, 50.0, 100.0], [200, 300, 700]
    training("train/0", trainer__clip=3, finished=False)  # it takes the first row, and is never evaluated
    for seed, (score, speed) in enumerate(zip(scores, speeds, strict=True)):
        model = training(f"train/{seed + 1}", seed)
        for task in ("one", "two"):
            evaluation("ar", 100 + seed, score, task, **model)
            evaluation("spec", speed, score, task, **model)
    evaluation("spec", 9999, task="one", done=1, **training("train/4", 3))
    evaluation("spec", **training("train/5", trainer__clip=2))
    report = built("train", "sweep")
    _, spec, other = rows_of(report.sections[0].numbers)
    assert (spec["model"], other["model"], spec["one seeds"]) == ("clip=1 (D8)", "clip=2 (D8)", 3)
    ups = [speed / (100 + seed) for seed, speed in enumerate(speeds)]
    for name, values in {"score": scores, "tok/s": speeds, "speed-up": ups}.items():
        assert (spec[f"one {name}"], spec[f"one {name} sd"]) == pytest.approx((fmean(values), stdev(values)), abs=1e-3)
    assert r"58.3 $\pm$ 38.2" in report.sections[0].files()["table.tex"]
    assert any("some seeds lack a finished evaluation" in note for note in report.sections[0].notes)

    curves, acceptance = (legend(report.figures[title]) for title in ("Held-out curves", "Acceptance by position"))
    colours = [curves[f"clip={clip}"].get_facecolor() for clip in (1, 2, 3)]
    assert len(set(colours)) == 3 and acceptance["clip=2 (D8)"].get_facecolor() == colours[1]
    assert {bar.get_facecolor() for bar in report.figures["Speed"].axes[0].patches} == {colours[0]}


def test_seeds_of_sampling_are_pooled_and_compared_with_ar_under_the_same_seed(no_plots):
    for seed, score in enumerate([25.0, 75.0]):
        for decode, task in [(decode, task) for decode in ("ar", "spec") for task in ("one", "two")]:
            evaluation(decode, 100, score, task, text="x" * seed, sampling={"temperature": 1, "seed": seed})
    _, spec = numbers()
    assert (spec["mean score"], spec["mean score sd"], spec["mean same as ar"]) == (50, 35.355, 1)


def test_checkpoints_and_repeats_of_a_run_are_not_pooled(no_plots):
    model = training("a/0")
    evaluation(**model)
    evaluation(**model | {"model": "a/0/best", "weights_hash": "b", "training": model["training"] | {"best": True}})
    evaluation(**training("a/1", seed=1, finished=False))
    assert [row["model"] for row in numbers()] == ["a (D8)", "a, best checkpoint (D8)", "a, unfinished (D8)"]
    evaluation(**training("b/0"))
    assert [row["paths"] for row in rows_of(built("sweep", "a", "b").sections[0].numbers)][::3] == ["a/0", "b/0"]


def test_a_tuned_model_agrees_with_its_own_start_up_to_each_replys_first_difference(no_plots):
    evaluation(model="other", stage="sft", model_hash="other", text="differs")
    evaluation("conf", model="start", model_hash="start", text="lossy")
    evaluation(model="start", model_hash="start")
    evaluation(**training("differs", start_hash="start"), first={"token_ids": [1, 9, 3, 1]})
    evaluation(**training("shorter", start_hash="start", data__limit=1), first={"token_ids": [1, 2]})
    evaluation(**training("orphan", start_hash="absent"))
    rows = numbers()[-3:]
    assert [row["starting model"] for row in rows] == ["start (D8): ar", "start (D8): ar", None]
    assert [row["one same as start"] for row in rows] == [0.75, 0.75, None]
    assert [row["one agreement with start"] for row in rows] == [round(1300 / 14, 3), round(1400 / 15, 3), None]
    assert "92.9% (3/4)" in built().sections[0].markdown()


def test_a_start_that_ran_more_items_is_compared_on_the_same_prompts_and_empties_no_plot():
    evaluation(model="start", model_hash="start", n=6, done=6, data_hash="more")
    for decode in ("ar", "spec"):
        evaluation(decode, first={"prompt": "another"}, **training("tuned", start_hash="start"))
    report = built()
    assert report.sections[0].table.rows[-1][-2:] == ["2.00", "100.0% (3/3)"] and len(report.figures) == 3


def test_an_export_is_compared_with_its_original_on_the_hub(no_plots):
    evaluation(model="org/base", stage="original", origin={"name": "org/base", "revision": "1"})
    for revision in "12":
        evaluation(model=f"packed{revision}", origin={"name": "org/base", "revision": revision})
    assert [row["one agreement with start"] for row in numbers()] == [None, 100, None]


def test_a_metric_that_is_no_percentage_is_named_and_left_out_of_the_mean(no_plots, command):
    evaluation(task="one")
    evaluation(task="text")
    edit_json(Path("sweep/1/results.json"), percent=False, score=0.8125, metrics={"text": {"bits,none": 0.8125}})
    [section, *_] = built().sections
    [row], files = rows_of(section.numbers), section.files()
    assert (row["text metric"], row["mean score"], row["mean tokens a pass"]) == ("bits", 50, 2)
    assert all(text in files["table.tex"] for text in ("text (bits)", "0.8125", "tokens a pass", "& 2.00"))
    assert "bits 0.8125 on 4 items" in command("score", "sweep")


def test_samples_show_the_reference_answer(no_plots):
    evaluation(first={"reference": "<18>"})
    evaluation(task="ifeval", first={"reference": ""})
    page = render(built(), {})
    assert "&lt;18&gt;" in page and page.count("Reference answer") == 1


def test_the_name_of_a_run_stays_text(command):
    hostile = '=1 <script src="x.js">$\\frac{ | \x1b[2J'
    for job, path in enumerate([hostile, "plain"]):
        training(f"sweep/{job}", data__name=path)
    printed = command("report", "sweep", "--no-wandb")
    assert "\x1b" not in printed and " <script" not in printed
    assert "<script" not in Path("sweep/report/report.html").read_text()
    assert "<script" in "".join(ElementTree.parse("sweep/report/held_out_curves.svg").getroot().itertext())
    with Path("sweep/report/training.csv").open() as file:
        assert next(csv.DictReader(file))["data.name"] == f"'{hostile}"


def test_five_tasks_fit_a_terminal(no_plots):
    tasks = "gsm8k", "math500", "ifeval", "humaneval_plus", "mbpp_plus"
    for seed in range(2):
        for task in tasks:
            evaluation("ar", 12_345 + seed, task=task, **training(f"a_long_name/{seed}", seed))
    text = built().sections[0].markdown()
    assert max(len(line) for line in text.splitlines() if line.startswith("|")) <= SCREEN_WIDTH
    assert all(text.count(f"| {title} ") == 1 for title in (*tasks, "mean", "tokens a pass"))


def test_of_many_runs_the_best_come_first_and_have_the_colours():
    for job in range(12):
        training(f"sweep/{job}", loss=12.0 - job, data__limit=job)
    report = built()
    best = [f"data.limit={job}" for job in range(11, -1, -1)]
    assert [row[0] for row in report.sections[0].table.rows] == best
    assert list(legend(report.figures["Held-out curves"])) == [*best[:10], "2 more"]


def test_a_long_table_is_ranked_by_tokens_a_pass_and_cut_only_on_the_terminal(no_plots, command):
    for job in range(41):
        training(f"sweep/{job}", data__limit=job)
        edit_json(Path(f"sweep/{job}/run.json"), metrics={"val/loss": job, "val/tokens_per_pass": job})
    printed = command("report", "sweep", "--no-wandb")
    assert printed.count("| data.limit=") == 20 and printed.splitlines()[2].startswith("| data.limit=40 ")
    assert "all 41 rows" in printed and Path("sweep/report/table.md").read_text().count("| data.limit=") == 41
