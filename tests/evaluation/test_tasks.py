import gzip
import json

import pytest

from bitmtp import BitMTPError, Engine
from bitmtp.evaluation.task import build_task
from tests.helpers import config


def task(name, *overrides):
    return build_task(config("eval", f"task={name}", *overrides)["task"])


def test_the_embedded_task_scores_the_last_number():
    for item in task("embedded").items(None, None):
        assert [item.score(reply) for reply in (item.reference, item.reference + " Or 99.", "")] == [1, 0, 0]


def test_real_gsm8k_references_score_full_marks(data_dir):
    items = task("gsm8k").items(None, data_dir)
    assert len(items) == sum(item.score(item.reference) for item in items) == 1319
    assert not any(item.score("It is 123456789.") for item in items)


def test_gsm8k_prompts_and_replies_are_those_of_lm_evals_own_model(smollm2, tmp_path):
    import lm_eval.tasks
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks._yaml_loader import load_yaml

    files = {split: str(tmp_path / f"gsm8k_{split}.jsonl.gz") for split in ("train", "test")}
    for split, numbers in (("train", range(10, 30)), ("test", range(2, 4))):
        with gzip.open(files[split], "wt") as file:
            file.writelines(
                json.dumps({"question": f"What is {n} + 1?", "answer": f"#### {n + 1}"}) + "\n" for n in numbers
            )
    theirs = load_yaml(f"{lm_eval.tasks.__path__[0]}/gsm8k/gsm8k.yaml", resolve_func=True)
    theirs |= {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": files}}
    samples = lm_eval.simple_evaluate(
        HFLM(str(smollm2), dtype="float32", device="cpu"),
        tasks=[theirs],
        num_fewshot=4,
        apply_chat_template=True,
        gen_kwargs={"max_gen_toks": 16},
        task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
    )["samples"]["gsm8k"]

    engine = Engine.from_pretrained(smollm2, dtype="float32")
    samples = [sample for sample in samples if sample["filter"] == "flexible-extract"]
    for item, sample in zip(task("gsm8k").items(None, tmp_path), samples, strict=True):
        assert engine.encode(item.prompt) == engine.encode(sample["arguments"][0][0])
        reply = engine.generate(item.prompt, max_new_tokens=16, stop=item.stop).text
        assert (reply, item.score(reply)) == (sample["resps"][0][0], sample["exact_match"])


def test_missing_task_files_are_named(tmp_path):
    with pytest.raises(BitMTPError, match=r"neither gsm8k_train\.jsonl\.gz"):
        task("gsm8k").items(None, tmp_path)
