"""`bitmtp-eval`, or `python eval.py`."""

from bitmtp.cli.command import run_command
from bitmtp.cli.models import choose_model, load_engine
from bitmtp.evaluation.settings import EvalSettings
from bitmtp.files import require_unused


def run(settings: EvalSettings) -> None:
    require_unused(settings.out)
    path, announcement = choose_model(settings.model)
    print(announcement, flush=True)
    engine = load_engine(path, settings)
    mode = engine.mode(settings.decode)
    from bitmtp.evaluation.evaluate import evaluate
    from bitmtp.evaluation.task import build_task

    task = build_task(settings.task | ({"max_new_tokens": settings.max_new_tokens} if settings.max_new_tokens else {}))
    results = evaluate(engine, path, mode, task, task.items(settings.limit, settings.data_dir), settings.out)
    print(
        "{task}, {decode}{note}: score {score:.1f} on {n} items, {tokens_per_second:,.0f} tok/s, "
        "{tokens_per_pass:.2f} tokens a pass. Results are in {out}".format(
            **results, note="" if mode.lossless else " (lossy)", out=settings.out
        )
    )


def main() -> None:
    run_command("eval", EvalSettings, run)
