"""Finding a model's folder, on disk or on the Hub. Light to import, so that a wrong name fails at once."""

import re
from functools import partial
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import HfApi, constants, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from bitmtp.errors import BitMTPError, briefly
from bitmtp.files import hash_files, user_path

HUB_TIMEOUT_SECONDS = 60  # what the Hub client waits for a file that it has no copy of
LICENCE_FILES = ["LICEN[CS]E*", "[Ll]icen[cs]e*", "NOTICE*", "USE_POLICY*"]
HUB_FILES = ["*.json", "*.jinja", "*.safetensors", *LICENCE_FILES]  # no pickles, no code
# All that decides a model's tokens and logits.
DEFINING_FILES = ["*.safetensors", "*config.json", "tokenizer.json", "special_tokens_map.json", "chat_template.*"]
MODEL_FOLDER = "model"  # within a training run


class Source(NamedTuple):
    name: str  # as the user gave it
    folder: Path
    revision: str | None  # the Hub commit

    def content_hash(self) -> str:
        return hash_files(file for pattern in DEFINING_FILES for file in sorted(self.folder.glob(pattern)))


def locate(name: str | Path, revision: str | None = None, files: list[str] = HUB_FILES) -> Source:
    """A model folder, a training run, or a Hub id, whose `files` are downloaded."""
    name = str(name)
    folder = user_path(name)
    if not folder.exists() and looks_like_hub_id(name):
        folder = _download(name, revision, files)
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


def _download(repository: str, revision: str | None, files: list[str]) -> Path:
    snapshot = partial(snapshot_download, repository, revision=revision, allow_patterns=files, ignore_patterns="*/*")
    try:
        cached = Path(snapshot(local_files_only=True))
    except LocalEntryNotFoundError:
        cached = None
    answered = False
    try:
        # A download would wait for ever where the Hub is silent. With a copy at hand, the client gives up sooner.
        timeout = min(constants.HF_HUB_ETAG_TIMEOUT, HUB_TIMEOUT_SECONDS) if cached else HUB_TIMEOUT_SECONDS
        answered = bool(HfApi().model_info(repository, revision=revision, timeout=timeout))
        return Path(snapshot())
    except Exception as error:  # its HTTP library's errors share no base class across Hub versions
        if cached and not answered:
            return cached
        raise BitMTPError(
            f"could not fetch {repository} from the Hugging Face Hub ({briefly(error)}), and there "
            "is no such folder. To use a local copy, pass model.path=FOLDER"
        ) from error
