"""A command's `--help`. Hydra's own lists every command's groups, and drops the comments that explain the settings."""

import re
from collections.abc import Iterator
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

CONFIGS = Path(__file__).parents[1] / "configs"
SETTING = re.compile(r"^ *(\w+):.*? # (.+)$", re.MULTILINE)


def help_text(command: str, config: DictConfig) -> str:
    groups = [group for group in sorted(config.hydra.runtime.choices) if (CONFIGS / group).is_dir()]
    choices = [f"  {group}: {', '.join(_options(group, config))}" for group in groups]
    text = "\n".join(["Choices:", *choices, "", "Settings:", *_settings(command, config)])
    return text.replace("$", "$$")  # Hydra reads it as a template


def _options(group: str, config: DictConfig) -> Iterator[str]:
    for file in sorted((CONFIGS / group).glob("*.yaml")):
        # An experiment suits the commands that have all its settings.
        if group != "experiment" or set(OmegaConf.load(file)) <= {"defaults", *config}:
            yield file.stem


def _settings(command: str, config: DictConfig) -> Iterator[str]:
    """As YAML, each with the comment that its files give it."""
    own = _comments([CONFIGS / f"{name}.yaml" for name in (command, "engine")])
    for name, value in OmegaConf.to_container(config).items():  # type: ignore[union-attr]
        if name != "hydra":
            comments = _comments(sorted(CONFIGS.glob(f"{name!s}/*.yaml"))) if isinstance(value, dict) else own
            for line in OmegaConf.to_yaml({name: value}).splitlines():
                comment = comments.get(line.partition(":")[0].strip())
                yield f"  {line}  # {comment}" if comment else f"  {line}"


def _comments(files: list[Path]) -> dict[str, str]:
    """Where several files explain a setting, the first does."""
    return {key: comment for file in reversed(files) for key, comment in SETTING.findall(file.read_text("utf-8"))}
