"""MATH-500, asked for a worked solution and marked by equivalence. lm-eval's own task wants a bare answer."""

from pathlib import Path
from typing import Any

from math_verify import parse, verify

from bitmtp.evaluation.harness import HarnessTask


class Math500Task(HarnessTask):
    instruction: str  # follows the problem

    def overrides(self, data_dir: Path | None) -> dict[str, Any]:
        return {
            "doc_to_text": lambda doc: f"{doc['problem']}\n\n{self.instruction}",
            "doc_to_target": "solution",
            "generation_kwargs": {"until": []},
            "process_results": _mark,
        }


def _mark(doc: dict[str, Any], replies: list[str]) -> dict[str, float]:
    return {"exact_match": float(verify(parse(rf"\boxed{{{doc['answer']}}}"), parse(replies[0])))}
