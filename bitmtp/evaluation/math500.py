"""MATH-500 with worked solutions, scored by Math-Verify. lm-eval's own task asks for a bare answer."""

from pathlib import Path
from typing import Any

from math_verify import parse, verify

from bitmtp.evaluation.harness import HarnessTask


class Math500Task(HarnessTask):
    instruction: str  # appended to each problem

    def overrides(self, data_dir: Path | None) -> dict[str, Any]:
        return {
            "doc_to_text": lambda doc: f"{doc['problem']}\n\n{self.instruction}",
            "doc_to_target": "solution",
            "generation_kwargs": {"until": []},
            "process_results": _mark,
        }


def _mark(doc: dict[str, Any], replies: list[str]) -> dict[str, float]:
    return {"exact_match": float(verify(parse(rf"\boxed{{{doc['answer']}}}"), parse(replies[0])))}
