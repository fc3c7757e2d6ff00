"""Finding a model's folder or GGUF file, on disk or on the Hub. Light to import, so that a wrong name fails at once."""

import glob
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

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
HUB_ID = r"\w[\w.-]*/\w[\w.-]*"
HUB_GGUF = re.compile(rf"({HUB_ID})/(.+\.gguf)", re.IGNORECASE)


class Source(NamedTuple):
    name: str  # as the user gave it
    path: Path  # a folder or a GGUF file
    revision: str | None  # the Hub commit

    @property
    def public_name(self) -> str:
        """Shared models carry no local path."""
        return self.name if self.revision else (self.path if self.path.is_file() else self.path.resolve()).name

    def defining_files(self) -> list[Path]:
        if self.path.is_file():
            return [self.path]
        return [file for pattern in DEFINING_FILES for file in sorted(self.path.glob(pattern))]

    def content_hash(self) -> str:
        return hash_files(self.defining_files())


def locate(name: str | Path, revision: str | None = None, files: list[str] = HUB_FILES) -> Source:
    """A model folder, a training run, a GGUF file, or a Hub id, whose `files` or GGUF are downloaded."""
    name = str(name)
    path = user_path(name)
    repository, file = found.groups() if (found := HUB_GGUF.fullmatch(name)) else (name, None)
    if not path.exists() and looks_like_hub_id(repository):
        return _download(name, repository, file, revision, files)
    if not (path.is_dir() or path.is_file()):
        raise BitMTPError(f"model path {name} is not a folder or a GGUF file")
    if revision is not None:
        kind = "file" if path.is_file() else "folder"
        raise BitMTPError(f"a revision applies to Hub models, but {name} is a local {kind}")
    if path.is_file():
        return Source(name, path, None)
    folder = next((folder for folder in (path, path / MODEL_FOLDER) if (folder / "config.json").is_file()), path)
    if not (file := _only_gguf(name, _names_in(folder))) and not (folder / "config.json").is_file():
        raise BitMTPError(f"{name} is not a model folder: it has no config.json or GGUF file")
    return Source(name, folder / (file or ""), None)


def looks_like_hub_id(name: str) -> bool:
    return bool(re.fullmatch(HUB_ID, name)) and not Path(name).parent.exists()


def _names_in(folder: Path) -> list[str]:
    return [entry.name for entry in folder.iterdir()]


def _only_gguf(place: str, names: list[str], wanted: str | None = None) -> str | None:
    """The file to open among a folder's or a repository's, or None if the model is the folder itself."""
    choices = sorted(name for name in names if name.lower().endswith(".gguf") and not name.startswith("."))
    if wanted in choices:
        return wanted
    if not wanted and (not choices or any(name.endswith(".safetensors") for name in names)):
        return None
    listed = ", ".join(map(repr, choices)) or "none"
    if wanted:
        raise BitMTPError(f"{place} has no file {wanted}. Its GGUF files: {listed}")
    if len(choices) > 1:
        raise BitMTPError(f"{place} holds several GGUF files. Pass model.path={place}/FILE with one of {listed}")
    return choices[0]


def _download(name: str, repository: str, wanted: str | None, revision: str | None, files: list[str]) -> Source:
    def snapshot(file: str | None, files: list[str] = files, **options: Any) -> Source:
        """Of that one file, or else of `files`."""
        allowed, ignored = ([glob.escape(file)], None) if file else (files, "*/*")
        options |= {"revision": revision, "allow_patterns": allowed, "ignore_patterns": ignored}
        folder = Path(snapshot_download(repository, **options))
        return Source(name, folder / (file or ""), folder.name)

    cached = info = None
    with suppress(LocalEntryNotFoundError, BitMTPError):
        file = wanted
        if not file:  # a cached GGUF stands for its repository only if no safetensors are missing beside it
            file = _only_gguf(repository, _names_in(snapshot(None, ["*.safetensors"], local_files_only=True).path))
        cached = found if (found := snapshot(file, local_files_only=True)).path.exists() else None
    try:
        # A download would wait for ever where the Hub is silent. With a copy at hand, the client gives up sooner.
        timeout = min(constants.HF_HUB_ETAG_TIMEOUT, HUB_TIMEOUT_SECONDS) if cached else HUB_TIMEOUT_SECONDS
        info = HfApi().model_info(repository, revision=revision, timeout=timeout)
        return snapshot(_only_gguf(repository, [sibling.rfilename for sibling in info.siblings or ()], wanted))
    except BitMTPError:
        raise
    except Exception as error:  # its HTTP library's errors share no base class across Hub versions
        if cached and not info:
            return cached
        local = "file" if wanted else "folder"
        raise BitMTPError(
            f"could not fetch {repository} from the Hugging Face Hub ({briefly(error)}), and there "
            f"is no such {local}. To use a local copy, pass model.path={local.upper()}"
        ) from error
