"""Reports on made-up evaluations, whose right figures are plain to see."""

import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import beta

from bitmtp.engine.modes import MODES
from bitmtp.evaluation.speed import loops, measure_speed
from bitmtp.files import write_json
from bitmtp.reporting.estimates import mean, rate, share
from bitmtp.reporting.page import spans
from bitmtp.reporting.paper import MAIN_TABLE, TASKS
from bitmtp.reporting.sweep import read_evaluation
from tests.helpers import files_under
from tests.reporting.made_up import evaluation, sample


def test_the_table_shows_each_stage_and_divides_by_the_sft_model(report):
    for task, speed in (("one", 100), ("two", 300)):
        evaluation("hybrid", 2 * speed + 100, 25.0, task, text="differs")
        evaluation("ar", speed + 10, 30.0, task)
        evaluation("ar", speed, 50.0, task, "tuned", stage="sft")
        evaluation("ar", speed, speed / 4, task, "release", stage="original")
    printed, rows = report()
    assert [row["model"] for row in rows] == ["release (original)", "tuned (SFT)", "m (D8)", "m (D8)"]
    assert {row["speed-ups divide by"] for row in rows} == {"tuned (SFT): ar"}
    assert [float(row["mean score"]) for row in rows] == [50, 50, 25, 30]
    wanted = ("one speed-up", "two speed-up", "mean tok/s", "mean speed-up", "mean same as ar")
    assert [float(rows[2][key]) for key in wanted] == [3, 2.333, 500, 2.5, 0.75]
    assert "25.0 / 500 / 2.50x" in printed and "25.0 / 500 / 2.50x" in Path("sweep/report/table.tex").read_text()
    assert "†" not in printed and printed.startswith(Path("sweep/report/table.md").read_text())


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"hardware": "A100"}, "differs in hardware"),
        ({"batch_size": 8}, "differs in batch_size"),
        ({"quantization": {"int8_activations": True}}, "differs in int8_activations"),
        ({"shape": "larger"}, "differs in shape"),
        ({"protocol": {"shots": 4}}, "same protocol"),
        ({"data_hash": "other"}, "same protocol"),
        ({"sampling": {"temperature": 1}}, "same protocol"),
        ({"n": 3, "done": 3, "limit": 3}, "same protocol"),
        ({"prompt_version": 1}, "same protocol"),
        ({"scoring_version": 1}, "same protocol"),
        ({"thinking": True}, "differs in thinking"),
        ({"done": 2}, "no whole run"),
    ],
)
def test_no_speed_up_is_formed_across_unlike_runs(report, changes, reason):
    evaluation("ar", **changes)
    evaluation("spec", 200)
    printed, (_, spec) = report()
    assert not any(value for key, value in spec.items() if key.endswith("speed-up"))
    assert reason in printed


def test_partial_runs_are_marked_and_repeats_kept_apart(report):
    evaluation("ar")
    evaluation("ar")
    evaluation("spec", done=1)
    evaluation("fused", limit=4)
    evaluation("conf", done=0)
    printed, rows = report()
    assert [row["decode"] for row in rows[:2]] == ["ar", "ar, run 2"]
    assert [row["one partial"] for row in rows[:4]] == ["", "", "unfinished, 1 of 4 items", "limit=4"]
    assert printed.count("†") == 3 + 1


@pytest.mark.parametrize(
    ("changes", "partial"),
    [
        ({}, ""),
        ({"limit": 164}, ""),
        ({"n": 5, "done": 5}, "5 items where the task has 164"),
        ({"n": 5, "done": 5, "limit": 20}, "5 items where the task has 164"),
        ({"altered_files": ["x.jsonl"]}, "x.jsonl is not the published file"),
    ],
)
def test_only_the_published_task_counts_as_whole(changes, partial):
    evaluation(task="humaneval_plus", **{"n": 164, "done": 164} | changes)
    assert read_evaluation(Path("sweep/0")).partial == partial


def test_a_report_shows_cut_replies_lenient_scores_and_failed_jobs(report):
    evaluation(first={"finish_reason": "length"}, lenient_score=75.0)
    for job in (0, 1):  # the first was scored later
        Path(f"sweep/{job}.failed").write_text("out of memory\n")
    printed, [row] = report()
    assert (row["one cut by the cap"], row["one lenient score"]) == ("1", "75.0")
    assert "In one, the cap cut" in printed and "75.0" in printed and "Job 0" not in printed
    assert "Job 1 failed, so its results are missing: out of memory" in printed


def test_results_of_format_2_are_read_unchanged_and_marked_beside_newer_ones(report):
    shutil.copytree(Path(__file__).with_name("format_2"), "sweep/0")
    before = files_under("sweep")
    evaluation()
    printed, (old, new) = report()
    column = "embedded [prompts=1, scoring=1]"
    assert (old[f"{column} score"], old[f"{column} cut by the cap"]) == ("0.0", "2")
    assert new["one [prompts=2, scoring=2] score"] == "50.0"
    assert f"In {column}, prompts or scoring are an earlier version's" in printed
    assert before.items() <= files_under("sweep").items()


def test_the_papers_figures_stand_beside_its_own_models_in_its_own_modes(report):
    name = "VCLab-PolyU/BitMTP-Bonsai-1.7B-D8"
    evaluation("hybrid", task="gsm8k", model=name)
    evaluation("hybrid", task="gsm8k", model=name, mode=MODES["hybrid"].model_dump() | {"threshold": 0.5})
    evaluation("hybrid", task="gsm8k")
    printed, rows = report()
    assert [row["gsm8k paper tok/s"] for row in rows] == ["920", "", ""]
    assert printed.count("57.47 / 920") == 1


def test_the_papers_means_are_those_of_its_rows():
    whole = [np.array(row, dtype=float) for row in MAIN_TABLE.values() if all(None not in pair for pair in row)]
    assert len(whole) == 6 and {len(row) for row in MAIN_TABLE.values()} == {len(TASKS)}
    for row in whole:
        assert (abs(row[:-1].mean(0) - row[-1]) <= [0.011, 0.6]).all()


def test_intervals_agree_with_theory():
    assert share(30.0, 100, 0).interval == pytest.approx(100 * beta.ppf([0.025, 0.975], 30.5, 70.5), abs=0.01)
    assert share(30.0, 100, 0).interval == share(30.0, 100, 1).interval
    low, high = mean([share(50.0, 400, seed) for seed in range(4)]).interval
    assert high - low == pytest.approx(2 * 1.96 * 50 / 1600**0.5, rel=0.1)
    assert share(0.0, 20, 0).interval == pytest.approx((0, 11.7), abs=1)
    tokens = np.random.default_rng(0).normal(100, 20, 400)
    low, high = rate(tokens, [1] * 400, 0).interval
    assert high - low == pytest.approx(2 * 1.96 * 20 / 400**0.5, rel=0.1)
    assert (rate(tokens, [1] * 400, 0) / rate(tokens, [2] * 400, 0)).interval == pytest.approx((2, 2))


def test_tokens_are_coloured_by_how_they_were_committed():
    assert spans(sample(0, 1)) == [("own", "b"), ("trusted", "c"), ("accepted", "d"), ("own", "a")]


def test_acceptance_tells_fresh_drafts_from_those_after_a_rejection():
    commits = [[0, 0, 0], [3, 3, 0], [3, 1, 0], [2, 0, 0], [2, 2, 0]]
    found = measure_speed([sample(0, 1) | {"commits": commits}])["acceptance"]
    assert found == {"histogram": [2, 1, 1, 1], "by_position": [0.75, 0.5, 0.25], "fresh": 1, "after_rejection": 0.5}


def test_a_reply_loops_if_most_of_it_repeats():
    fresh = list(range(100))
    assert loops(fresh + [7] * 150) and loops(fresh[:30] * 3)
    assert not any(map(loops, ([], [7] * 7, fresh, fresh + [7] * 50, fresh * 2)))


def test_looping_replies_are_counted_apart(report):
    for task in ("one", "two"):
        looping = {"token_ids": [7] * 100, "decoded": 100}
        evaluation("ar", task=task, first=looping | {"passes": 100, "decode_seconds": 1})
        evaluation("spec", 200, task=task, first=looping | {"passes": 10, "decode_seconds": 0.1})
    printed, _ = report("--project", "mine")
    last = printed.splitlines()[-4].replace("|", " ").split()
    assert last == ["mean", "m", "(D8)", "spec", "2/8", "7.00", "2.00", "7.00x", "2.00x"]
    assert "without looping replies" in Path("sweep/report/acceptance_by_position.svg").read_text()
    assert list(Path("sweep/report/wandb").rglob("without_looping_replies_*"))


def test_results_from_before_loops_were_counted_claim_no_count(report):
    evaluation("ar")
    evaluation("spec", first={"token_ids": [7] * 100})
    older = Path("sweep/0/results.json")
    write_json(older, {key: value for key, value in json.loads(older.read_text()).items() if "loop" not in key})
    printed, _ = report()
    rows = [line.replace("|", " ").split() for line in printed.splitlines()[-4:-2]]
    assert {row[3]: row[4] for row in rows} == {"ar": "-", "spec": "1/4"}


def test_text_from_users_and_models_stays_text(report):
    hostile = '=1+1 <script src="x.js">&_$\\frac{ | [a](b) {{ 7 }}'
    evaluation("spec", model=hostile, task=hostile, text=hostile, first={"prompt": hostile, "reference": hostile})
    printed, [row] = report()
    assert row["model"].startswith("'=1+1") and not any(key.startswith("=") for key in row)
    assert " <script" not in printed and "[a](b)" not in printed
    assert r"\&\_\$\textbackslash{}frac\{" in Path("sweep/report/table.tex").read_text()

    tags, texts, page = [], [], HTMLParser()
    page.handle_starttag, page.handle_data = lambda *tag: tags.append(tag), texts.append
    page.feed(Path("sweep/report/report.html").read_text())
    assert "&lt;script" in Path("sweep/report/speed.svg").read_text()
    assert hostile in texts and not {"script", "link", "a"} & {name for name, _ in tags}
    assert [dict(attributes)["src"][:5] for name, attributes in tags if name == "img"] == ["data:"] * 3


def test_the_wandb_report_validates_offline_and_its_run_holds_what_it_shows(report):
    from wandb_workspaces.reports.v2 import PanelGrid, Report, internal

    evaluation("ar")
    evaluation("spec", 200)
    printed, _ = report("--project", "mine")
    spec = internal.ReportViewspec.model_validate_json(Path("sweep/report/wandb_report.json").read_text())
    parsed = Report._from_model(spec)
    panels = [block.panels[0] for block in parsed.blocks if isinstance(block, PanelGrid)]
    [run] = Path("sweep/report/wandb").glob("offline-run-*")
    assert (parsed.project, len(panels)) == ("mine", 6) and "offline" in printed
    assert run.name.rpartition("-")[2] in spec.model_dump_json()
    for panel in panels:
        assert list(run.glob(f"files/media/*/{getattr(panel, 'table_name', None) or panel.media_keys[0]}_*"))
    [table] = run.glob("files/media/table/results_*")
    assert "50.0 / 200 / 2.00x" in json.loads(table.read_text())["data"][1]


def test_a_report_replaces_only_an_earlier_report(report):
    evaluation()
    Path("sweep/report").mkdir()
    Path("sweep/report/table.md").write_text("mine")
    with pytest.raises(SystemExit, match="already holds"):
        report()
    shutil.rmtree("sweep/report")
    assert report() == report()


def test_results_of_format_1_are_read_unchanged(report, command):
    shutil.copytree(Path(__file__).with_name("format_1"), "sweep")
    before = files_under("sweep")
    printed, (_, fused) = report()
    assert (fused["embedded tok/s"], fused["embedded same as ar"]) == ("1578.339", "1.0")
    assert "3.12x" in printed and "Every box holds" in Path("sweep/report/report.html").read_text()
    assert "4.00 tokens a pass" in command("score", "sweep")
    assert before.items() <= files_under("sweep").items()


def test_results_from_the_future_are_refused(report):
    evaluation(format_version=5)
    with pytest.raises(SystemExit, match="upgrade BitMTP"):
        report()
