"""Sizes and hashes of the built-in tasks' published data, to detect a shortened or edited copy."""

import hashlib
import json
from pathlib import Path

from bitmtp.evaluation.task import Task, local_file, read_records

SIZES = {"embedded": 100, "gsm8k": 1319, "math500": 500, "ifeval": 541, "humaneval_plus": 164, "mbpp_plus": 378}
DIGESTS = {
    "gsm8k": ["78032424859cc7ca", "dfca7a7de99a90d0"],
    "math500": ["b679c245a9ffb693"],
    "ifeval": ["c98392aa4d52a0b4"],
    "humaneval_plus": ["06a715faed5f80ed"],
    "mbpp_plus": ["1f51a0639729834e"],
}


def altered_files(task: Task, data_dir: Path | None) -> list[str]:
    """The task's local files whose records are not the published ones."""
    if data_dir is None or task.name not in DIGESTS:
        return []
    return [name for name in task.file_names if _digest(local_file(data_dir, name)) not in DIGESTS[task.name]]


def _digest(path: Path) -> str:
    """Hashes the parsed records, so that compression, line endings and key order do not matter."""
    return hashlib.sha256(json.dumps(read_records(path), sort_keys=True).encode()).hexdigest()[:16]
