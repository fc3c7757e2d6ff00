"""Generation tasks whose prompts, answer extraction and metrics are lm-eval's."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import lm_eval.tasks
from datasets import Dataset, DatasetDict
from lm_eval.api.instance import Instance
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks._yaml_loader import load_yaml
from pydantic import NonNegativeInt

from bitmtp.errors import BitMTPError, one_line
from bitmtp.evaluation.task import Item, Task


class HarnessTask(Task):
    yaml: str  # within lm-eval's tasks folder
    files: dict[str, str]  # for each split, its file in `data_dir`
    shots: NonNegativeInt
    fewshot_seed: int
    filter: str
    metric: str

    def items(self, limit: int | None, data_dir: Path | None) -> list[Item]:
        config = load_yaml(Path(lm_eval.tasks.__file__).parent / self.yaml, resolve_func=True)
        config["num_fewshot"] = self.shots
        config["filter_list"] = [entry for entry in config["filter_list"] if entry["name"] == self.filter]
        if not config["filter_list"] or self.metric not in (entry["metric"] for entry in config["metric_list"]):
            raise BitMTPError(f"{self.yaml} has no filter {self.filter!r} with a metric {self.metric!r}")
        if data_dir is not None:
            files = {split: _local_file(data_dir, name) for split, name in self.files.items()}
            config["custom_dataset"] = lambda **_: DatasetDict({k: Dataset.from_json(v) for k, v in files.items()})
        try:
            task = ConfigurableTask(config=config)
        except Exception as error:  # each format and transport has its own
            place = data_dir or "the Hub; for local files, pass data_dir=FOLDER"
            raise BitMTPError(
                f"cannot read {self.name} ({one_line(error.__cause__ or error)[:200]}) from {place}"
            ) from error
        task.set_fewshot_seed(self.fewshot_seed)
        # Our own renderer applies the chat template, so that evaluation sees the ids that training saw.
        task.build_all_requests(
            limit=limit,
            apply_chat_template=True,
            fewshot_as_multiturn=True,
            chat_template=lambda messages, **_: json.dumps(messages),
        )
        return [
            Item(
                json.loads(instance.args[0]),
                task.doc_to_target(instance.doc),
                instance.args[1]["until"],
                partial(self._score, task, instance),
            )
            for instance in task.instances
        ]

    def _score(self, task: Any, instance: Instance, reply: str) -> float:
        instance.resps = [reply]
        task._filters[0].apply([instance])
        return float(task.process_results(instance.doc, [instance.filtered_resps[self.filter]])[self.metric])


def _local_file(folder: Path, name: str) -> str:
    for path in (folder / f"{name}.gz", folder / name):
        if path.expanduser().is_file():
            return str(path.expanduser())
    raise BitMTPError(f"data_dir {folder} has neither {name}.gz nor {name}")
