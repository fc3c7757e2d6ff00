"""Finding a model's folder, on disk or on the Hub. Light to import, so that a wrong name fails at once."""

import re
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from bitmtp.errors import BitMTPError, briefly

HUB_TIMEOUT_SECONDS = 4
LICENCE_FILES = ["LICEN[CS]E*", "[Ll]icen[cs]e*", "NOTICE*", "USE_POLICY*"]
HUB_FILES = ["*.json", "*.jinja", "*.safetensors", *LICENCE_FILES]  # no pickles, no code
MODEL_FOLDER = "model"  # within a training run


class Source(NamedTuple):
    name: str  # as the user gave it
    folder: Path
    revision: str | None  # the Hub commit


def locate(name: str | Path, revision: str | None = None) -> Source:
    """A model folder, a training run, or a Hub id, which is downloaded."""
    name = str(name)
    folder = Path(name).expanduser()
    if not folder.exists() and looks_like_hub_id(name):
        folder = _download(name, revision)
        return Source(name, folder, folder.name)
    if not folder.is_dir():
        raise BitMTPError(f"model path {name} is not a folder")
    if revision is not None:
        raise BitMTPError(f"a revision applies to Hub models, but {name} is a local folder")
    for candidate in (folder, folder / MODEL_FOLDER):
        if (candidate / "config.json").is_file():
            return Source(name, candidate, None)
    raise BitMTPError(f"{name} is not a model folder: it has no config.json")


def looks_like_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).parent.exists()


def _download(repository: str, revision: str | None) -> Path:
    def snapshot(offline: bool) -> Path:
        return Path(
            snapshot_download(
                repository, revision=revision, allow_patterns=HUB_FILES, ignore_patterns="*/*", local_files_only=offline
            )
        )

    try:
        # A download would wait and retry for minutes where the Hub is silent.
        HfApi().model_info(repository, revision=revision, timeout=HUB_TIMEOUT_SECONDS)
        return snapshot(offline=False)
    except Exception as error:  # its HTTP library's errors share no base class across Hub versions
        try:
            return snapshot(offline=True)
        except LocalEntryNotFoundError:
            raise BitMTPError(
                f"could not fetch {repository} from the Hugging Face Hub ({briefly(error)}), and there "
                "is no such folder. To use a local copy, pass model.path=FOLDER"
            ) from error
