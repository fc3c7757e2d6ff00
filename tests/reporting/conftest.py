import csv
from pathlib import Path

import pytest


@pytest.fixture
def report(command):
    """What it printed, and the rows of its CSV."""

    def run(*options):
        printed = command("report", "sweep", *(options or ["--no-wandb"]))
        with Path("sweep/report/table.csv").open() as file:
            return printed, list(csv.DictReader(file))

    return run
