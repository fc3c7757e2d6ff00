"""The model card for a run's model folders. It may be published, so it names no local file."""

import logging
import re
from pathlib import Path
from typing import Any

import xxhash
import yaml
from lightning.pytorch import Callback, Trainer

from bitmtp.data.settings import EMBEDDED
from bitmtp.files import durable, remove_drafts
from bitmtp.models.model import Origin
from bitmtp.text import escape_markdown
from bitmtp.training.callbacks import BestModel, Summary
from bitmtp.training.prepare import Prepared
from bitmtp.training.runs import BEST_FOLDER
from bitmtp.training.settings import TrainSettings

log = logging.getLogger(__name__)
CARD = "README.md"
USAGE = """\
With BitMTP installed, give this folder or its Hub id as `MODEL`:

```bash
bitmtp-generate model.path=MODEL   # chat
bitmtp-serve model.path=MODEL      # OpenAI's API
```

```python
from bitmtp import Engine

engine = Engine.from_pretrained("MODEL")
print(engine.generate([{"role": "user", "content": "What is 12 times 7?"}]).text)
```"""


class ModelCard(Callback):
    """Must come after `Summary` among the callbacks."""

    def __init__(self, settings: TrainSettings, prepared: Prepared, summary: Summary) -> None:
        self.settings, self.prepared, self.summary = settings, prepared, summary
        self.base = _nearest_on_the_hub(settings, prepared)
        corpora = zip(settings.data.corpora(), prepared.inputs.data_commits or (), strict=False)
        self.datasets = list(dict.fromkeys(corpus.path for corpus, commit in corpora if commit))

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        callbacks, folder = trainer.callbacks, self.settings.out / BEST_FOLDER  # type: ignore[attr-defined]
        if any(isinstance(c, BestModel) and c.step == trainer.global_step for c in callbacks) and folder.exists():
            self.write(trainer, folder)

    def write(self, trainer: Trainer, folder: Path) -> None:
        """A card that the user wrote or edited stays as it is."""
        if not trainer.is_global_zero:
            return
        if (path := folder / CARD).exists() and not _is_unedited(path.read_bytes()):
            return log.warning(f"{path} was edited, so it is not brought up to date")
        remove_drafts(path)  # they would be uploaded
        with durable(path) as file:
            file.write(_signed(self._text(trainer.global_step).encode()))

    def _text(self, step: int) -> str:
        start, metadata = self.prepared.start, yaml.safe_dump(self._metadata(), sort_keys=False)
        size = f"{start.architecture.parameters / 1e6:,.1f}M"
        if start.frozen:
            title = f"A {size} model with a ternary drafter"
            purpose = "The drafter makes it faster in BitMTP. The model was frozen, so its tokens are unchanged."
        elif start.drafting:
            title = f"A ternary {size} model that drafts"
            purpose = f"It proposes {start.block_size} tokens a pass, which BitMTP verifies."
        else:
            title, purpose = f"A ternary {size} model", "It was trained with BitMTP."
        sections = [
            f"---\n{metadata}---",
            f"# {title}",
            f"{purpose} {self._origin()}",
            f"## Use\n\n{USAGE}",
            f"## Recipe\n\n{self._recipe(step)}",
            f"## Held-out figures\n\n{self._figures(step)}",
        ]
        return "\n\n".join(sections) + "\n\n"

    def _metadata(self) -> dict[str, Any]:
        start = self.prepared.start
        tags = ["ternary"] if not start.frozen or (start.original and start.original.quantization) else []
        tags += ["speculative-decoding"] if start.frozen or start.drafting else []
        metadata = {"library_name": "bitmtp", "pipeline_tag": "text-generation", "tags": tags}
        repository = self.base and "/".join(self.base.name.split("/")[:2])  # without a GGUF file's name
        known = {"base_model": repository, "datasets": self.datasets}
        return metadata | {key: value for key, value in known.items() if value}

    def _origin(self) -> str:
        if self.prepared.start.kind == "random":
            return "Training started from random weights."
        if not self.base:
            return "Training started from a local model, whose licence applies."
        through = "" if self.prepared.inputs.model_commit else "a local model that derives from "
        base = escape_markdown(f"{self.base.name} (commit {self.base.revision:.7})")
        return f"Training started from {through}{base}, whose licence applies."

    def _recipe(self, step: int) -> str:
        start, schedule, objective = self.prepared.start, self.prepared.schedule, self.settings.objective
        # Only numeric options are listed, since a string could be a path or a secret.
        options = objective.model_dump(exclude_defaults=True, exclude={"options"})
        numbers = {k: v for k, v in (options | options.get("drafter", {})).items() if isinstance(v, int | float)}
        corpora = [
            "the embedded task" if c.path == EMBEDDED else str(c) if c.path in self.datasets else "local files"
            for c in self.settings.data.corpora()
        ]
        facts = {
            "Objective": ", ".join([objective.name, *(f"{key}={value}" for key, value in numbers.items())]),
            "Data": f"{len(self.prepared.examples):,} examples from {', '.join(dict.fromkeys(corpora))}",
            "Steps": f"{step:,} of {schedule.steps:,}, with {schedule.batch_size} examples each",
            "Peak learning rate": f"{schedule.peak_learning_rate:.2g}",
            "Ternary weights": f"the {start.scheme.rule} rule, in groups of {start.scheme.group_size}",
            "Seed": str(self.settings.seed),
        }
        return "\n".join(f"- {name}: {escape_markdown(fact)}" for name, fact in facts.items())

    def _figures(self, step: int) -> str:
        held_out, summary = self.prepared.held_out, self.summary
        if not held_out or summary.validated_step is None:
            return "None were measured."
        earlier = "" if summary.validated_step == step else f", last measured before this model's step {step:,}"
        table = summary.table(summary.validated_step, markdown=True)
        return "\n\n".join(filter(None, [f"On {len(held_out):,} examples{earlier}:", table, summary.damage()]))


def _nearest_on_the_hub(settings: TrainSettings, prepared: Prepared) -> Origin | None:
    """The starting model's Hub id or, if it is local, that of the Hub model from which it derives."""
    if settings.model.path and prepared.inputs.model_commit:
        return Origin(name=settings.model.path, revision=prepared.inputs.model_commit)
    origin = prepared.start.original.origin if prepared.start.original else None
    return origin if origin and origin.revision else None


def _signed(text: bytes) -> bytes:
    """Appends a checksum line, by which a later edit can be detected."""
    return text + f"<!-- BitMTP model card, version 1, {xxhash.xxh3_64_hexdigest(text)} -->\n".encode()


def _is_unedited(card: bytes) -> bool:
    return card == _signed(re.sub(rb"<!--.*\n\Z", b"", card))
