"""IFEval, whose scorer needs NLTK's sentence splitter and draws random numbers."""

from pathlib import Path
from typing import Any

import nltk
from langdetect import DetectorFactory

from bitmtp.errors import BitMTPError
from bitmtp.evaluation.harness import HarnessTask


class IFEvalTask(HarnessTask):
    def overrides(self, data_dir: Path | None) -> dict[str, Any]:
        # Loading the task downloads the splitter unless NLTK finds it.
        if data_dir is not None:
            nltk.data.path.insert(0, str((data_dir / "nltk_data").expanduser().resolve()))
        DetectorFactory.seed = 0
        return {"doc_to_target": lambda doc: ""}  # IFEval has no reference answers

    def check_scorer(self) -> None:
        try:
            nltk.sent_tokenize("One. Two.")
        except LookupError:
            raise BitMTPError(
                "scoring IFEval needs NLTK's punkt_tab: run `python -m nltk.downloader punkt_tab`, or put it in "
                "data_dir/nltk_data/tokenizers. With score=false, it can be scored elsewhere"
            ) from None

    def is_mean(self, aggregation: object) -> bool:
        return True  # some metrics average over instructions instead of items, but all are means
