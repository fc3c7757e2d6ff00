"""Arguments as people type them, rewritten in Hydra's grammar, which takes few characters unquoted."""

# ruff: noqa: PTH110  (Path.exists raises on a long text)
import codecs
import re
import sys
from os.path import exists
from typing import Any

from hydra._internal.utils import get_args_parser
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from bitmtp.cli.errors import plain_errors
from bitmtp.cli.help import CONFIGS
from bitmtp.errors import BitMTPError
from bitmtp.files import user_path

OWN_CONFIGS = "configs"  # in the working directory
PATH_KEYS = {"path", "out", "new_out", "data_dir", "include_path", "prompts"}
NAME_KEYS = PATH_KEYS | {"revision", "name", "column"}  # text, even if it looks like a number
STOP_KEYS = {"stop", "until"}  # only here is \n a line end: paths and LaTeX have backslashes of their own
QUOTED = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
BARE = r"(?:\$\{.*?\}|[^\[\]{},])+"
KEY = r"(?!\w:[\\/])(?P<key>[\w.-]+):"  # and not a Windows drive
ITEM = re.compile(rf"(?P<lead>\s*(?:{KEY}\s*)?)(?P<item>{QUOTED}|{BARE})", re.DOTALL)  # of a list or a mapping
ESCAPE = re.compile(r"""\\([nrt\\"']|u[0-9a-fA-F]{4})""")


def hydra_arguments(arguments: list[str]) -> list[str]:
    """What Hydra already reads rightly stays as it is, since sweeps record their overrides."""
    parsed = get_args_parser().parse_intermixed_args(arguments)
    options = [argument for argument in arguments if argument not in parsed.overrides]
    if parsed.config_dir or any(map(_names_own_config, parsed.overrides)):
        options.append(f"--config-dir={user_path(parsed.config_dir or OWN_CONFIGS)}")
    return [*(_override(text, parsed.multirun) for text in parsed.overrides), *options]


def standard_input() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise BitMTPError("standard input is not UTF-8 text; convert it, as with iconv -f cp1252 -t utf-8") from None


class RequireJobs(Callback):
    """Hydra would run a sweep of no jobs, and succeed."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        parser = OverridesParser.create(GlobalHydra.instance().config_loader())
        with plain_errors():
            for override in parser.parse_overrides(list(config.hydra.overrides.task)):
                if override.is_discrete_sweep() and not list(override.sweep_iterator()):
                    raise BitMTPError(f"the sweep has no jobs, since {override.input_line} gives no values")


def _names_own_config(override: str) -> bool:
    """Otherwise the folder stays off Hydra's search path, where any file could replace Hydra's own and run code."""
    group, _, choices = override.lstrip("+").partition("=")
    files = [f"{group}/{choice}.yaml" for choice in re.findall(r"[\w.-]+", choices)]
    return any(exists(f"{OWN_CONFIGS}/{file}") and not (CONFIGS / file).exists() for file in files)


def _override(text: str, multirun: bool) -> str:
    key, equals, value = text.partition("=")
    if equals and not value and key.rpartition(".")[2] in PATH_KEYS:  # it would silently stand for the default
        raise BitMTPError(f"{key}= is empty; is a shell variable unset?")
    if equals:
        text = f"{key}={_value(key, value, multirun)}"
    if not _parsed(text):
        raise BitMTPError(
            f'cannot read the argument {text!r}: write key=value, with any list as \'key=["one","another"]\''
        )
    return text


def _value(key: str, value: str, multirun: bool) -> str:
    is_file = bool(value) and exists(user_path(value))
    if re.fullmatch(r"[\[{].*[\]}]", value, re.DOTALL) and not is_file:
        in_mapping = value.lstrip("[ ").startswith("{") or ",{" in value.replace(" ", "")

        def rewritten(match: re.Match[str]) -> str:
            if match["key"] and not in_mapping:  # "User:" among stops, or a URL
                return _item(key, match[0].strip())
            return match["lead"] + _item(f"{key}.{match['key']}" if match["key"] else key, match["item"])

        return ITEM.sub(rewritten, value)
    if (parsed := _parsed(f"key={value}")) and parsed.is_sweep_override():
        return _quoted(key, value) if is_file else value
    if multirun and not parsed and not is_file:
        return ",".join(_item(key, choice) for choice in value.split(","))
    return _item(key, value)


def _item(key: str, text: str) -> str:
    name, parsed = key.lstrip("+~").rpartition(".")[2], _parsed(f"key={text}")
    bare = text[1:-1] if re.fullmatch(QUOTED, text, re.DOTALL) else text
    if name in STOP_KEYS and ESCAPE.search(bare):
        return _quoted(key, ESCAPE.sub(lambda escape: codecs.decode(escape[0], "unicode_escape"), bare))
    if not parsed or bare.startswith("~"):
        return _quoted(key, bare)
    is_number = isinstance(parsed.value(), int | float)
    return _quoted(key, text) if is_number and name in NAME_KEYS | STOP_KEYS else text


def _quoted(key: str, text: str) -> str:
    # Runs compare the paths of their model and data as typed, and expand them on their own.
    if re.match(r"~([/\\]|$)", text) and not re.match(r"\+*(model\.|data\.|stop$)", key):
        text = str(user_path(text))
    return QuotedString(text, Quote.double).with_quotes()


def _parsed(override: str) -> Override | None:
    try:
        return OverridesParser.create().parse_overrides([override])[0]
    except HydraException:
        return None
