"""Our lm-eval model, and lm-eval's tasks through `eval.py`, against lm-eval's own `HFLM` on SmolLM2."""

import json
from functools import partialmethod
from pathlib import Path

import lm_eval
import pytest
import yaml
from datasets import Dataset, DatasetDict
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml
from lm_eval.utils import sanitize_list

from bitmtp import BitMTPError, Engine
from bitmtp.evaluation.adapter import BitMTPLM
from bitmtp.evaluation.harness import BUILT_IN
from bitmtp.evaluation.results import read_samples
from bitmtp.files import read_json, read_jsonl
from bitmtp.reporting.paper import CAPABILITY_TASKS
from tests.checkpoints import bonsai
from tests.evaluation.stand_ins import write_jsonl
from tests.helpers import edit_json, task

FACTS = [
    {"q": "The capital of France is", "options": ["Rome", "Paris", "a small fish"], "gold": 1},
    {"q": "Water freezes at", "options": ["zero degrees", "noon", "A"], "gold": 0},
    {"q": "Cats are", "options": ["A", "B", "animals"], "gold": 1},
]


@pytest.fixture(scope="module")
def theirs(smollm2):
    # In float32, its softmax strays by more than we allow over a long text.
    return HFLM(str(smollm2), dtype="float32", softmax_dtype="float64", device="cpu")


@pytest.fixture(scope="module")
def ours(smollm2):
    return BitMTPLM(Engine.from_pretrained(smollm2, dtype="float32"), batch_size=2)


def ask(model, kind, *arguments):
    return getattr(model, kind)([Instance(kind, {}, args, 0) for args in arguments])


def test_likelihoods_are_those_of_hflm(ours, theirs):
    story = "The quick brown fox jumps over the lazy dog. " * 30  # longer than a chunk of prefill
    pairs = [(fact["q"], f" {option}") for fact in FACTS for option in fact["options"]]
    pairs += [("", "Hello there"), ("Trailing space ", "moves"), (story[:1090], story[1090:]), ("猫は", "かわいい")]
    found, expected = (ask(model, "loglikelihood", *pairs) for model in (ours, theirs))
    assert [value for value, _ in found] == pytest.approx([value for value, _ in expected], abs=1e-3)
    assert [greedy for _, greedy in found] == [greedy for _, greedy in expected]
    assert {greedy for _, greedy in found} == {True, False}
    found, expected = (ask(model, "loglikelihood_rolling", (story,), ("Hi",)) for model in (ours, theirs))
    assert found == pytest.approx(expected, abs=1e-3)


def test_generations_are_those_of_hflm(ours, theirs):
    chat = [{"role": "user", "content": "Name three colours."}]
    assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)
    requests = [
        ("def fibonacci(n):\n", {"until": ["\ndef", "else"], "max_gen_toks": 30}),
        ("The capital of France is", {"until": ".", "do_sample": False, "temperature": 0.5}),
        (ours.apply_chat_template(chat), {"until": [], "max_new_tokens": 12}),
    ]
    assert ask(ours, "generate_until", *requests) == ask(theirs, "generate_until", *requests)


def test_a_text_past_the_context_is_read_in_windows_and_a_prompt_is_refused(tmp_path):
    bonsai(tmp_path)
    ours = BitMTPLM(Engine.from_pretrained(tmp_path, "cpu", int8_activations=False))
    theirs, text = HFLM(str(tmp_path), dtype="float32", device="cpu"), "Zebras quiz! " * 100
    expected = ask(theirs, "loglikelihood_rolling", (text,))
    assert ask(ours, "loglikelihood_rolling", (text,)) == pytest.approx(expected, rel=1e-4)
    with pytest.raises(BitMTPError, match="too many"):
        ask(ours, "loglikelihood", (text, "!"))


def test_gsm8k_prompts_and_replies_are_those_of_hflm(ours, theirs, tmp_path):
    files = {split: str(tmp_path / f"gsm8k_{split}.jsonl") for split in ("train", "test")}
    for split, numbers in (("train", range(10, 30)), ("test", range(2, 4))):
        write_jsonl(files[split], [{"question": f"What is {n} + 1?", "answer": f"#### {n + 1}"} for n in numbers])
    config = load_yaml(BUILT_IN / "gsm8k/gsm8k.yaml", resolve_func=True)
    config |= {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": files}}
    options = {"num_fewshot": 4, "apply_chat_template": True, "gen_kwargs": {"max_gen_toks": 16}}
    expected, adapted = (
        lm_eval.simple_evaluate(
            model, tasks=[dict(config)], task_manager=TaskManager(include_defaults=False), **options
        )
        for model in (theirs, ours)
    )
    assert adapted["results"] == expected["results"]
    samples = [sample for sample in expected["samples"]["gsm8k"] if sample["filter"] == "flexible-extract"]
    for item, sample in zip(task("gsm8k").items(None, tmp_path), samples, strict=True):
        assert ours.engine.encode(item.prompt) == ours.engine.encode(sample["arguments"][0][0])
        assert ours.engine.generate(item.prompt, max_new_tokens=16, stop=item.stop).text == sample["resps"][0][0]


def write_task(name, facts=FACTS, **config):
    Path("tasks").mkdir(exist_ok=True)
    write_jsonl(f"{name}.jsonl", facts)
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(Path(f"{name}.jsonl").resolve())}}}
    Path(f"tasks/{name}.yaml").write_text(
        yaml.dump({"task": name, "test_split": "test", "doc_to_text": "q"} | data | config)
    )


@pytest.fixture
def own_tasks_only(monkeypatch):
    """Spares indexing lm-eval's thousands of tasks."""
    monkeypatch.setattr(
        "bitmtp.evaluation.harness.TaskManager", lambda **options: TaskManager(**options | {"include_defaults": False})
    )


@pytest.mark.parametrize(
    ("name", "metric", "scale"),
    [("facts", "acc,none", 100), ("prose", "word_perplexity,none", 1), ("votes", "exact_match,vote", 100)],
)
def test_any_task_runs_by_name_and_scores_as_with_hflm(command, own_tasks_only, theirs, smollm2, name, metric, scale):
    choice = {"output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": "gold"}
    write_task("many", **choice)
    write_task("few", FACTS[:1], **choice)
    group = {
        "group": "facts",
        "task": ["many", "few"],
        "aggregate_metric_list": [{"metric": "acc", "weight_by_size": True}],
    }
    Path("tasks/facts.yaml").write_text(yaml.dump(group))
    write_task("prose", output_type="loglikelihood_rolling", doc_to_target="q")
    vote = [
        {
            "name": "vote",
            "filter": [{"function": "remove_whitespace"}, {"function": "majority_vote"}, {"function": "take_first"}],
        }
    ]
    write_task(
        "votes",
        doc_to_target="{{options[gold]}}",
        repeats=2,
        filter_list=vote,
        generation_kwargs={"until": ["."], "max_gen_toks": 4},
    )

    command(
        "evaluate",
        f"model.path={smollm2}",
        "task=lm_eval",
        f"task.name={name}",
        "task.include_path=tasks",
        "dtype=float32",
        "logger=csv",
        "out=e",
    )
    manager = TaskManager(include_path="tasks", include_defaults=False)
    expected = lm_eval.simple_evaluate(theirs, tasks=[name], task_manager=manager, bootstrap_iters=0)["results"][name][
        metric
    ]
    results = json.loads(Path("e/results.json").read_text())
    assert expected > 0 and results["score"] == pytest.approx(scale * expected, rel=1e-4)
    assert len(read_samples(Path("e"))) == results["samples"]
    assert f"{results['score']:.{1 if scale == 100 else 4}f}" in command("report", "e", "--no-wandb")


def test_lm_evals_command_line_scores_a_gguf_as_python_scores_its_folder(command, run, monkeypatch):
    monkeypatch.setattr(TaskManager, "__init__", partialmethod(TaskManager.__init__, include_defaults=False))
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # it runs pip
    monkeypatch.setattr("lm_eval.__main__.setup_logging", lambda: None)  # its handler would outlive this test
    write_task("facts", output_type="multiple_choice", doc_to_choice="options", doc_to_target="gold")
    write_task("replies", doc_to_target="q", generation_kwargs={"until": ["."], "max_gen_toks": 9})
    command("export", f"model.path={run}", "out=model.gguf")
    flags = ["--tasks=facts,replies", "--include_path=tasks", "--apply_chat_template", "--log_samples", "-o=out/r.json"]
    assert "bitmtp (" in command("harness", "--model_args=pretrained=model.gguf,decode=spec", *flags)
    expected = lm_eval.simple_evaluate(
        BitMTPLM(Engine.from_pretrained(run)),
        tasks=["facts", "replies"],
        task_manager=TaskManager(include_path="tasks"),
        apply_chat_template=True,
    )
    assert read_json(next(Path("out").glob("r_*.json")))["results"] == expected["results"]
    for name, samples in expected["samples"].items():
        found = read_jsonl(next(Path("out").glob(f"samples_{name}_*")))
        assert json.dumps([s["resps"] for s in found]) == json.dumps([sanitize_list(s["resps"]) for s in samples])
    with pytest.raises(SystemExit, match="error: max_length: Extra inputs"):
        command("harness", "--model_args=pretrained=model.gguf,max_length=9", *flags)


def test_tasks_that_would_run_code_unconfined_are_refused(own_tasks_only):
    write_task("risky", doc_to_target="q", unsafe_code=True, dataset_path="never/loaded")
    write_task("prompt_robustness_math", doc_to_target="q")
    for name in ("risky", "prompt_robustness_math"):
        with pytest.raises(BitMTPError, match="unconfined"):
            task("lm_eval", f"task.name={name}", "task.include_path=tasks").items(None, None)
    with pytest.raises(BitMTPError, match="no task named 'absent'"):
        task("lm_eval", "task.name=absent").items(None, None)


def capability_records(name):
    """Two made-up records in the columns of the task's data set."""
    options = ["red", "a big cat", "two", "none at all"]
    lettered = {"text": options, "label": list("ABCD")}
    targets = {"choices": options, "labels": [1, 1, 0, 0]}
    record = {
        "mmlu": {"choices": options, "answer": 1},
        "winogrande": {"sentence": "Ada met Ben and _ waved.", "option1": "Ada", "option2": "Ben", "answer": "2"},
        "hellaswag": {"ctx_a": "Ada runs.", "ctx_b": "she", "activity_label": "Run", "endings": options, "label": "1"},
        "boolq": {"passage": "Cats purr.", "label": 1},
        "piqa": {"goal": "Boil water", "sol1": "heat it", "sol2": "freeze it", "label": 0},
        "triviaqa": {"answer": {"aliases": ["red", "crimson"]}},
        "commonsense_qa": {"choices": {"text": [*options, "six"], "label": list("ABCDE")}, "answerKey": "B"},
        "truthfulqa_mc2": {"mc2_targets": targets},
    }.get(name, {"choices": lettered, "answerKey": "B"})
    return [record | {"question": question, "question_stem": question} for question in ("Which?", "How many?")]


@pytest.fixture(scope="module")
def manager():
    return TaskManager()


@pytest.mark.parametrize("name", CAPABILITY_TASKS)
def test_the_capability_suite_scores_as_with_hflm(command, manager, monkeypatch, tmp_path, name):
    records = Dataset.from_list(capability_records(name))
    splits = DatasetDict(dict.fromkeys(["train", "dev", "validation", "test"], records))
    monkeypatch.setattr("datasets.load_dataset", lambda **_: splits)
    monkeypatch.setattr("bitmtp.evaluation.harness.TaskManager", lambda **_: manager)
    bonsai(tmp_path / "m")
    edit_json(tmp_path / "m/config.json", max_position_embeddings=2048)  # TruthfulQA's prompt is long
    options = ["model.int8_activations=false", "device=cpu", "max_new_tokens=3", "logger=csv", "out=e"]
    command("evaluate", "model.path=m", f"task={name}", *options)
    theirs = HFLM("m", dtype="float32", device="cpu")
    expected = lm_eval.simple_evaluate(
        theirs, tasks=[name], task_manager=manager, gen_kwargs={"max_gen_toks": 3}, bootstrap_iters=0
    )["results"][name]
    results = json.loads(Path("e/results.json").read_text())
    found = results["metrics"][name]
    assert found == pytest.approx({key: expected[key] for key in found}, abs=1e-4)
    assert results["score"] == pytest.approx(100 * found.get("acc,none", found.get("exact_match,remove_whitespace")))
