"""`bitmtp-eval`, or `python eval.py`."""

import sys
from typing import Any

from bitmtp.cli.command import run_command
from bitmtp.cli.models import choose_model, load_engine, open_checkpoint
from bitmtp.cli.sweeps import MODEL_PATH, current_sweep, holds_runs
from bitmtp.errors import AlreadyDone, BitMTPError
from bitmtp.evaluation.results import RESULTS, check_out, check_still_current, claimed
from bitmtp.evaluation.sandbox import NoSandbox
from bitmtp.evaluation.settings import EvalSettings
from bitmtp.evaluation.task import build_task
from bitmtp.files import require_writable, user_path
from bitmtp.tracking import wandb_run
from bitmtp.training.runs import training_of


def run(settings: EvalSettings) -> None:
    out = settings.out
    finished_job = current_sweep() and (out / RESULTS).is_file()
    if not finished_job:
        check_out(out)
        require_writable(out)
    path, announcement = choose_model(settings.model)
    print(announcement, flush=True)
    checkpoint = open_checkpoint(path, settings.model)
    from bitmtp.evaluation.answers import Answerer
    from bitmtp.evaluation.conditions import describe_inputs, describe_run
    from bitmtp.evaluation.evaluate import generate, score, summary

    task = build_task(settings.task | ({"max_new_tokens": settings.max_new_tokens} if settings.max_new_tokens else {}))
    items, obstacle = task.items(settings.limit, settings.data_dir), None
    if not items:
        raise BitMTPError(f"{task.name} has no items")
    inputs = describe_inputs(checkpoint, task, items, settings)
    if finished_job:
        check_still_current(out, inputs)
        raise AlreadyDone(out)
    try:
        if settings.score:
            task.check_scorer()
    except NoSandbox as error:  # generating is still worth while
        print(f"Scoring will have to wait: {error}", flush=True)
        obstacle = error
    engine = load_engine(checkpoint, settings)
    answerer = Answerer(engine, settings.decode, task, items, settings.batch_size, settings.sampling, settings.seed)
    if answerer.cut_prompts:
        print(f"{answerer.cut_prompts} of {len(items)} prompts are cut to {task.cut_prompts_to} tokens")

    conditions = inputs | describe_run(checkpoint, answerer, settings)
    conditions |= {
        "model_hash": checkpoint.source.content_hash(),  # as a run that starts from this model records it
        "training": training_of(checkpoint.source.path),
        "has_drafter": checkpoint.model.drafter is not None,
        "seed": settings.seed,
    }
    with claimed(out, conditions), wandb_run(settings.logger, out, "eval", conditions) as tracker:
        try:
            generate(answerer, out)
        except KeyboardInterrupt:
            print(f"To resume, repeat the command with out={out}")
            raise
        if obstacle:
            raise BitMTPError(f"the generations are kept in {out}, but {obstacle}")
        if not settings.score:
            return print(f"Generated {len(items)} samples. To score them: bitmtp-score {out}")
        results = score(task, items, out)
        print(summary(results, out))
        if tracker:
            tracker.log(_figures(results, conditions))


def _figures(results: dict[str, Any], conditions: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in results.items() if key not in conditions}


def main() -> None:
    paths = [argument.removeprefix(MODEL_PATH) for argument in sys.argv if argument.startswith(MODEL_PATH)]
    if any(path and holds_runs(user_path(path)) for path in paths):
        sys.argv.append("--multirun")
    run_command("eval", EvalSettings, run)
