r"""GSM8K. The paper's answer extraction rejects `$18.00` and `$\boxed{18}$.`, so we also report a lenient score."""

from statistics import fmean

from bitmtp.evaluation.harness import HarnessTask
from bitmtp.evaluation.numbers import announced_number, last_number
from bitmtp.evaluation.task import Item, Sample, Scores, answer_of


class GSM8KTask(HarnessTask):
    def score(self, items: list[Item], samples: list[Sample]) -> Scores:
        scores = super().score(items, samples)
        of_items = [
            marks | {"lenient_score": marks["score"] or float(_has_value(answer_of(sample), item.reference))}
            for item, sample, marks in zip(items, samples, scores.of_items, strict=True)
        ]
        lenient = fmean(marks["lenient_score"] for marks in of_items)
        metrics = {self.name: scores.metrics[self.name] | {"exact_match,lenient": lenient}}
        return scores._replace(of_items=of_items, metrics=metrics, lenient_score=100 * lenient)


def _has_value(reply: str, solution: str) -> bool:
    given = announced_number(reply)
    return (last_number(reply) if given is None else given) == last_number(solution)
