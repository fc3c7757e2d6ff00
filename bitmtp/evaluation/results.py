"""Reading evaluations back, and setting them beside plain decoding."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from bitmtp.errors import BitMTPError
from bitmtp.files import check_version, read_json

FORMAT_VERSION = 1
RESULTS, SAMPLES = "results.json", "samples.jsonl"
SAME_CONDITIONS = ("model", "quantization", "protocol", "n", "hardware", "dtype")


class Evaluation(NamedTuple):
    results: dict[str, Any]
    outputs: list[list[int]]


def read_evaluations(folder: Path) -> list[Evaluation]:
    evaluations = []
    for path in sorted(folder.rglob(RESULTS), key=lambda path: (len(str(path)), path)):  # job 2 before job 10
        results = read_json(path)
        check_version(results, FORMAT_VERSION, path)
        with path.with_name(SAMPLES).open() as samples:
            evaluations.append(Evaluation(results, [json.loads(line)["token_ids"] for line in samples]))
    if not evaluations:
        raise BitMTPError(f"{folder} holds no finished evaluation")
    return evaluations


def comparison_table(evaluations: list[Evaluation]) -> str:
    """Markdown. A row is compared only with `ar` on the same model, protocol and hardware."""
    rows = [["task", "decode", "score", "tok/s", "tokens a pass", "speed-up", "same as ar"]]
    for results, outputs in evaluations:
        speed_up = same = "-"
        for plain in evaluations:
            if plain.results["decode"] == "ar" and all(plain.results[k] == results[k] for k in SAME_CONDITIONS):
                speed_up = f"{results['tokens_per_second'] / plain.results['tokens_per_second']:.2f}x"
                same = f"{sum(a == b for a, b in zip(outputs, plain.outputs, strict=True))}/{len(outputs)}"
        figures = (
            f"{results['score']:.1f}",
            f"{results['tokens_per_second']:,.0f}",
            f"{results['tokens_per_pass']:.2f}",
        )
        rows.append([results["task"], results["decode"], *figures, speed_up, same])
    models = [evaluation.results["model"] for evaluation in evaluations]
    if len(set(models)) > 1:
        rows = [[model, *row] for model, row in zip(["model", *models], rows, strict=True)]
    return markdown_table(rows)


def markdown_table(rows: list[list[str]]) -> str:
    header, *body = [[cell.replace("|", "\\|") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    lines = [header, ["-" * width for width in widths], *body]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
