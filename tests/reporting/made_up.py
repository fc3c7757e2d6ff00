"""Made-up evaluations and training runs, whose right figures are plain to see."""

from pathlib import Path

from bitmtp.engine.modes import MODES
from bitmtp.engine.runtime import Runtime
from bitmtp.evaluation.results import PROMPT_VERSION, write_samples
from bitmtp.evaluation.speed import measure_speed
from bitmtp.files import read_json, write_json
from bitmtp.training.runs import describe_training
from tests.helpers import ROOT


def sample(index, speed, text="a"):
    timing = {"decode_seconds": 4 / speed, "prefill_seconds": 0.1, "first_token_seconds": 0.2}
    tokens = {"token_ids": [1, 2, 3, len(text)], "decoded": 4, "passes": 2, "commits": [[0, 0, 1], [3, 1, 0]]}
    return {"index": index, "prompt": "a", "text": f"bcd{text}", "pieces": [*"bcd", text], **tokens, **timing}


def evaluation(decode="ar", speed=100, score=50.0, task="one", model="m", done=4, text="a", first=None, **changes):
    folder = Path("sweep", str(len(list(Path("sweep").glob("*")))))
    samples = [sample(index, speed, text if index == 0 else "a") for index in range(done)]
    samples = [one | (first or {}) if one["index"] == 0 else one for one in samples]
    stage = changes.get("stage", "mtp")
    conditions = {
        "format_version": 3, "task": task, "decode": decode, "mode": MODES[decode].model_dump(), "n": 4, "limit": None,
        "model": model, "weights_hash": "abc", "stage": stage, "shape": "s", "quantization": None, "sampling": None,
        "drafting": {"block_size": 8} if stage == "mtp" else None, "protocol": {"shots": 0}, "data_hash": "d",
        "hardware": "H100", "dtype": "bfloat16", "batch_size": 1, "runtime": Runtime().model_dump(),
        "prompt_version": PROMPT_VERSION, "config_hash": "c", "altered_files": [], "samples": changes.get("n", 4),
        "thinking": None,
    } | changes  # fmt: skip
    write_json(folder / "evaluation.json", conditions)
    write_samples(folder, samples)
    if done == conditions["n"]:
        write_json(folder / "results.json", conditions | {"score": score, "percent": True} | measure_speed(samples))


def training(folder, seed=0, loss=1.0, finished=True, start_hash=None, **changes):
    """Writes a run, and returns what an evaluation of its model records. `trainer__clip=2` sets `trainer.clip`."""
    record = read_json(ROOT / "tests/training/format_2/run.json")
    settings = record["settings"] | {"seed": seed}
    for name, value in changes.items():
        group, key = name.split("__")
        settings[group] = settings.get(group, {}) | {key: value}
    record |= {"format_version": 3, "finished": finished, "model_hash": start_hash, "settings": settings}
    record["learning_rate"] = settings["trainer"]["learning_rate"] or record["learning_rate"]
    figures = {"metrics": {"val/loss": loss, "val/next_token_loss": loss}} if finished else {}
    write_json(Path(folder, "run.json"), record | figures)
    write_log(folder, 0, {0: 9.0, 3: 2 * loss} | ({6: loss} if finished else {}))
    facts = describe_training(record) | {"best": False}
    return {"model": str(folder), "weights_hash": str(folder)[::-1], "training": facts}


def write_log(run, version, losses, ending=""):
    path = Path(run, f"logs/version_{version}/metrics.csv")
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = ["step,val/loss,val/next_token_loss", *(f"{step},{loss},{loss}" for step, loss in losses.items())]
    path.write_text("\r\n".join([*lines, ending]))
