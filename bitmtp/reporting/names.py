"""Naming things by the settings in which they differ. Training runs that differ only in their seed share a name."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import accumulate
from pathlib import PurePath
from typing import Any, NamedTuple, TypeVar

from bitmtp.training.runs import MAY_CHANGE

T = TypeVar("T")
Settings = dict[str, Any]
HASHES = ("data", "config")
GENERATED_FOLDER = re.compile(r"[\d_.-]+")  # a job's number, or a time
# By group, what two runs must share for its settings to compare. A drafter is trained by a recipe of its own.
COMPARED_WITHIN: dict[str, Callable[[Settings], object]] = {
    "other": lambda recipe: None,
    "model": lambda recipe: recipe.get("model.path"),
    "trainer": lambda recipe: "objective.drafter.layers" in recipe,
    "objective": lambda recipe: recipe.get("objective.name"),
    "incidental": lambda recipe: recipe,  # how a run is carried out is named only where nothing else differs
}
SHORT_KEYS = {"model.path": "model", "objective.name": "objective", "data.path": "data"}
MAX_VALUE_LENGTH, MAX_LIST_LENGTH, MAX_LISTED = 40, 120, 6  # lengths are in characters


class Trained(NamedTuple):
    folder: PurePath
    training: dict[str, Any]  # see `describe_training`

    @property
    def recipe(self) -> Settings:
        """The settings that decide what the run computes."""
        return {key: value for key, value in self.training["settings"].items() if _group(key) != "incidental"}

    @property
    def given_folder(self) -> PurePath:
        """Its folder, less the parts that its user did not choose."""
        return next(path for path in (self.folder, *self.folder.parents) if not GENERATED_FOLDER.fullmatch(path.name))


def grouped(items: Iterable[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def differences(settings: Sequence[Settings], groups: Sequence[Hashable]) -> list[Settings]:
    """For each, the settings that vary within its group."""
    members = grouped(range(len(settings)), groups.__getitem__)
    varying = {group: _varying([settings[at] for at in found]) for group, found in members.items()}
    return [
        {key: own[key] for key in varying[group] if key in own} for own, group in zip(settings, groups, strict=True)
    ]


def bracketed(settings: Settings) -> str:
    """As in `fused [rows=32]`."""
    shown = ", ".join(f"{key}={value}" for key, value in settings.items() if value is not None)
    return f" [{shown}]" if shown else ""


def short_path(path: str | PurePath) -> str:
    return "/".join(str(path).removesuffix("/").removesuffix("/model").split("/")[-2:])


def listed(names: Iterable[str]) -> str:
    """For a note, which should stay short in a sweep of any size."""
    names = list(dict.fromkeys(names))
    shown = [name for name, end in zip(names, accumulate(map(len, names)), strict=True) if end <= MAX_LIST_LENGTH]
    shown = shown[:MAX_LISTED] or names[:1]
    more = f" and {len(names) - len(shown)} more" if len(names) > len(shown) else ""
    return ("; " if any("," in name for name in shown) else ", ").join(shown) + more


def name_runs(runs: list[Trained]) -> dict[int, str]:
    """By position: the folder that the user chose, with the settings that set the run apart from those beside it."""
    pools = _seed_pools(runs)
    firsts = [runs[pool[0]] for pool in pools]
    folders = [_common_folder([runs[at].given_folder for at in pool]) for pool in pools]
    # A sweep's jobs are compared with each other, and runs with names of their own with those from the same start.
    peers = [
        (folder.parent, run.recipe.get("model.path")) if run.folder == run.given_folder else folder
        for run, folder in zip(firsts, folders, strict=True)
    ]
    labels = []
    for pool, folder, shown in zip(pools, folders, _telling_settings(firsts, peers), strict=True):
        apart = bracketed({_short_key(key): _short_value(key, value) for key, value in shown.items()})
        if apart and (len(set(folders)) == 1 or not folder.name):
            labels.append(apart[2:-1])
        else:
            labels.append(short_path(folder if apart or len(pool) > 1 else runs[pool[0]].folder) + apart)
    uses = Counter(labels)
    return {
        at: label if uses[label] == 1 else f"{label} in {runs[pool[0]].folder}"
        for label, pool in zip(labels, pools, strict=True)
        for at in pool
    }


def _seed_pools(runs: list[Trained]) -> list[list[int]]:
    """The positions of runs that differ in their seed alone. A pool in which a seed repeats is split further."""
    criteria: list[Callable[[Trained], object]] = [
        lambda run: [run.recipe, run.training["start_hash"], run.training["data_version"]],
        lambda run: run.training["settings"],
        lambda run: str(run.folder.parent),
        id,
    ]

    def split(pool: list[int], depth: int) -> list[list[int]]:
        if depth and len({runs[at].training["seed"] for at in pool}) == len(pool):
            return [pool]
        parts = grouped(pool, lambda at: json.dumps(criteria[depth](runs[at]), sort_keys=True))
        return [found for part in parts.values() for found in split(part, depth + 1)]

    return split(list(range(len(runs))), 0)


def _telling_settings(runs: list[Trained], peers: Sequence[Hashable]) -> list[Settings]:
    shown: list[Settings] = [{} for _ in runs]
    for group, shared in COMPARED_WITHIN.items():
        settings = [{key: v for key, v in run.training["settings"].items() if _group(key) == group} for run in runs]
        groups = [(peer, json.dumps(shared(run.recipe), sort_keys=True)) for peer, run in zip(peers, runs, strict=True)]
        shown = [own | more for own, more in zip(shown, differences(settings, groups), strict=True)]
    return shown


def _group(key: str) -> str:
    group, _, name = key.partition(".")
    if group == "callbacks" or name in MAY_CHANGE.get(group, ()) or key == "trainer.keep_latents":
        return "incidental"
    return group if group in COMPARED_WITHIN and key not in SHORT_KEYS else "other"


def _common_folder(folders: list[PurePath]) -> PurePath:
    return PurePath(*os.path.commonprefix([folder.parts for folder in folders]))  # type: ignore[arg-type]


def _short_key(key: str) -> str:
    return SHORT_KEYS.get(key) or re.sub(r"^(trainer|objective|callbacks|model(\.shape)?)\.", "", key)


def _short_value(key: str, value: Any) -> str:
    if isinstance(value, str):
        text = short_path(value) if key.endswith(".path") else value
    else:
        text = f"{value:.6g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= MAX_VALUE_LENGTH else f"...{text[3 - MAX_VALUE_LENGTH :]}"


def _varying(group: list[Settings]) -> list[str]:
    keys = dict.fromkeys(key for settings in group for key in settings)
    varying = [key for key in keys if len({json.dumps(settings.get(key)) for settings in group}) > 1]
    # A hash says nothing to a reader, so it shows only where nothing else tells two apart.
    plain = [key for key in varying if key not in HASHES]
    told_apart = {json.dumps([settings.get(key) for key in plain]) for settings in group}
    return plain if len(told_apart) == len({json.dumps(settings, sort_keys=True) for settings in group}) else varying
