"""A model folder's safetensors files, read and written a shard at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from bitmtp.errors import BitMTPError, one_line
from bitmtp.files import read_json, write_json

SHARD_BYTES = 2 << 30


class Entry(NamedTuple):
    file: Path
    shape: tuple[int, ...]


class Tensors(ABC):
    """A model's stored tensors, by Transformers' names."""

    path: Path
    entries: dict[str, Entry]

    def require(self, name: str, *shapes: tuple[int, ...]) -> None:
        """Check that a tensor is there, with one of these shapes."""
        if name not in self.entries:
            raise BitMTPError(f"tensor {name} is missing from {self.path}")
        file, shape = self.entries[name]
        if shape not in shapes:
            raise BitMTPError(f"tensor {name} in {file} has shape {list(shape)}, not {list(shapes[0])}")

    def read(self, name: str, rows: int | None = None) -> Tensor:
        """A tensor, or its first rows."""
        tensor = self._read(name, rows)
        if tensor.is_floating_point() and not all(bound.isfinite() for bound in tensor.aminmax()):
            raise BitMTPError(f"tensor {name} in {self.entries[name].file} has values that are not finite")
        return tensor

    @abstractmethod
    def _read(self, name: str, rows: int | None) -> Tensor: ...


class Shards(Tensors):
    def __init__(self, folder: Path, stem: str) -> None:
        single, index = folder / f"{stem}.safetensors", folder / f"{stem}.safetensors.index.json"
        if single.is_file():
            files = [single]
        elif index.is_file():
            files = [folder / Path(name).name for name in set(read_json(index).get("weight_map", {}).values())]
        else:
            raise BitMTPError(f"{folder} has no {single.name} or index of shards (pickles are never loaded)")
        self.path, self.entries = folder, {}
        for file in sorted(files):
            with _opened(file) as shard:
                names, self.metadata = shard.keys(), shard.metadata() or {}
                self.entries |= {name: Entry(file, tuple(shard.get_slice(name).get_shape())) for name in names}

    def _read(self, name: str, rows: int | None) -> Tensor:
        """Each read maps the file anew, so its pages leave with the tensor."""
        with _opened(self.entries[name].file) as shard:
            return shard.get_tensor(name) if rows is None else shard.get_slice(name)[:rows]


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, "pt") as shard:
            yield shard
    except (SafetensorError, OSError) as error:
        raise BitMTPError(f"{file} is missing, truncated or damaged: {one_line(error)}") from error


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, stem: str) -> None:
    """Write one file, or shards and their index, as Transformers does."""
    files: dict[str, str] = {}
    size = 0
    for number, shard in enumerate(_fill_shards(tensors), 1):
        file = f"{stem}-{number:05}.safetensors"
        save_file(shard, folder / file, metadata={"format": "pt"})
        (folder / file).chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask, which our folder followed
        files |= dict.fromkeys(shard, file)
        size += sum(tensor.nbytes for tensor in shard.values())
    if number == 1:
        (folder / file).rename(folder / f"{stem}.safetensors")
    else:
        write_json(folder / f"{stem}.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": files})


def _fill_shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor.cpu().contiguous()
        size += tensor.nbytes
    yield shard
