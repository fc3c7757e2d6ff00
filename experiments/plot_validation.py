"""A run's held-out curves. Usage: plot_validation.py RUN OUT, which writes OUT/validation.csv and .svg."""

import sys
from pathlib import Path

import pandas
from matplotlib import pyplot

PANELS = {
    "next_token_loss": "Next-token loss",
    "start_agreement": "Agreement with the original's top token",
    "tokens_per_pass": "Expected tokens a pass",
}

run, out = map(Path, sys.argv[1:])
entries = pandas.concat(map(pandas.read_csv, sorted(run.glob("logs/*/metrics.csv")))).set_index("step")
curves = entries.filter(regex=r"^val/\w+$").dropna(how="all").rename(columns=lambda name: name.removeprefix("val/"))
figure, axes = pyplot.subplots(1, len(PANELS), figsize=(12, 3.2), layout="constrained")
for panel, (name, title) in zip(axes, PANELS.items(), strict=True):
    curves[name].plot(ax=panel, marker=".", title=title, label="ternary", grid=True)
curves["original_loss"].plot(ax=axes[0], style="--", label="original", logy=True, grid=True)
axes[0].legend()
out.mkdir(parents=True, exist_ok=True)
curves.to_csv(out / "validation.csv", float_format="%.4g")
pyplot.rcParams["svg.fonttype"] = "none"
figure.savefig(out / "validation.svg", metadata={"Date": None})
