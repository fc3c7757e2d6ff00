"""HumanEval+ and MBPP+: EvalPlus's problems and checks, with each solution in a sandbox of its own."""

import hashlib
import inspect
import json
import pickle
import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import joblib
import psutil
from evalplus.data.humaneval import _ready_human_eval_plus_path
from evalplus.data.mbpp import _ready_mbpp_plus_path, mbpp_deserialize_inputs
from evalplus.data.utils import CACHE_DIR
from filelock import FileLock
from pydantic import PositiveFloat
from tqdm import tqdm

from bitmtp.errors import BitMTPError, one_line
from bitmtp.evaluation import code_worker
from bitmtp.evaluation.programs import extract_program
from bitmtp.evaluation.sandbox import NoSandbox, Sandbox
from bitmtp.evaluation.task import Item, Sample, Scores, Task, answer_of, local_file, read_records

PACKAGES = ("evalplus", "numpy", "psutil")
SECONDS = 300  # per problem; more than EvalPlus's own minute for each of the two sets of tests
KEYS = {"task_id", "prompt", "entry_point", "canonical_solution", "base_input", "plus_input", "atol"}
VERDICT_CACHE: dict[bytes, str] = {}
PROBE = {  # a trivial problem, to check that the sandbox works
    "prompt": "",
    "canonical_solution": "def f(): return 1",
    "entry_point": "f",
    "base_input": [[]],
    "plus_input": [[]],
    "atol": 0,
}


class CodeTask(Task):
    dataset: Literal["humaneval", "mbpp"]
    file: str  # in `data_dir`
    instruction: str | None  # if set, the prompt is a chat turn; otherwise the model continues the raw prompt
    stop: list[str]
    min_time_limit: PositiveFloat  # seconds per test
    memory_gib: PositiveFloat

    def items(self, limit: int | None, data_dir: Path | None) -> list[Item]:
        problems = (read_records(local_file(data_dir, self.file), KEYS) if data_dir else self._download())[:limit]
        return [Item(self._prompt(p), p["canonical_solution"], self.stop, document=p) for p in problems]

    @property
    def file_names(self) -> list[str]:
        return [self.file]

    def check_scorer(self) -> None:
        try:
            if (verdict := self._check(PROBE, str(PROBE["canonical_solution"]))) != "pass":
                raise BitMTPError(f"a correct solution got the verdict {verdict}")
        except BitMTPError as error:
            raise NoSandbox(
                f"generated code cannot be run safely here ({error}). That needs Linux 5.13 or later with Landlock "
                "enabled, and libseccomp. Copy the results to such a machine, and run bitmtp-score on the folder"
            ) from error

    def score(self, items: list[Item], samples: list[Sample]) -> Scores:
        problems = [item.document for item in items]
        programs = [
            self._program(problem, answer_of(sample)) for problem, sample in zip(problems, samples, strict=True)
        ]
        room = psutil.virtual_memory().available // self._memory_bytes  # sandboxes that fit at their memory limit
        pool = ThreadPoolExecutor(max(min(joblib.cpu_count(), room), 1))
        try:
            checks = pool.map(self._check_once, problems, programs)
            verdicts = list(tqdm(checks, f"{self.name}, scoring", len(items), leave=False, mininterval=1))
        finally:
            pool.shutdown(cancel_futures=True)
        of_items = [
            {"score": float(verdict == "pass"), "task_id": problem["task_id"], "verdict": verdict, "program": program}
            for problem, verdict, program in zip(problems, verdicts, programs, strict=True)
        ]
        return Scores(100 * fmean(verdict == "pass" for verdict in verdicts), of_items, {})

    @property
    def _memory_bytes(self) -> int:
        return int(self.memory_gib * 2**30)

    def _download(self) -> list[dict[str, Any]]:
        try:
            with FileLock(Path(CACHE_DIR, "bitmtp.lock")):  # EvalPlus's download is not atomic
                fetch = _ready_mbpp_plus_path if self.dataset == "mbpp" else _ready_human_eval_plus_path
                return read_records(Path(fetch()), KEYS)
        except BitMTPError as error:
            raise BitMTPError(f"{error}; delete it to fetch it again") from error
        except OSError as error:
            raise BitMTPError(
                f"cannot fetch {self.name} ({one_line(error)}); for a local {self.file}, pass data_dir=FOLDER"
            ) from error

    def _prompt(self, problem: dict[str, Any]) -> list[dict[str, Any]] | str:
        if self.instruction is None:
            return problem["prompt"]
        return [{"role": "user", "content": f"{self.instruction}\n\n```python\n{problem['prompt'].strip()}\n```"}]

    def _program(self, problem: dict[str, Any], reply: str) -> str:
        opening = "" if self.instruction else f"```python\n{problem['prompt']}"  # the reply continues the prompt's code
        return extract_program(opening + reply, problem["entry_point"])

    def _with_inputs(self, problem: dict[str, Any]) -> dict[str, Any]:
        """Restores MBPP's tuples, sets and complex numbers, which JSON cannot hold."""
        keys = ("base_input", "plus_input") if self.dataset == "mbpp" else ()
        return problem | {key: mbpp_deserialize_inputs(problem["task_id"], problem[key]) for key in keys}

    def _check_once(self, problem: dict[str, Any], program: str) -> str:
        """Caches verdicts, since the decoding modes in a sweep mostly generate the same programs."""
        key = hashlib.sha256(json.dumps([problem, program, self.min_time_limit, self.memory_gib]).encode()).digest()
        if key not in VERDICT_CACHE:
            VERDICT_CACHE[key] = self._check(self._with_inputs(problem), program)
        return VERDICT_CACHE[key]

    def _check(self, problem: dict[str, Any], program: str) -> str:
        token = secrets.token_hex()
        status, errors = Sandbox(PACKAGES, self._memory_bytes, SECONDS).run(
            inspect.getsource(code_worker), pickle.dumps((token, self.dataset, problem, program, self.min_time_limit))
        )
        verdict = code_worker.read_verdict(errors, token)
        if verdict is None:  # the sandbox or the reference solution failed, not the program under test
            cause = errors.strip().rpartition("\n")[2] or "it was killed"
            raise BitMTPError(f"checking {problem.get('task_id', 'a solution')} failed: {cause}")
        return "killed" if status is None else verdict
