"""A GGUF file's header. The `gguf` package refuses Bonsai's and BitNet's types, and takes seconds over a vocabulary."""

import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bitmtp.errors import BitMTPError, one_line

MAGIC, VERSIONS = b"GGUF", (2, 3)
# Several times what the largest vocabularies need, and small enough that a damaged header is refused at once.
MAX_HEADER_BYTES, MAX_ARRAY, MAX_ENTRIES, MAX_NAME = 64 << 20, 1 << 20, 1 << 14, 256
NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}  # by value type
STRING, ARRAY = 8, 9


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]  # outermost first, as in PyTorch
    type_id: int
    offset: int  # from the start of the file


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]
    alignment: int
    file_size: int


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            if file.read(len(MAGIC)) != MAGIC:
                raise BitMTPError(f"{path} is neither a model folder nor a GGUF file")
            size = path.stat().st_size
            with mmap.mmap(file.fileno(), min(size, MAX_HEADER_BYTES), access=mmap.ACCESS_READ) as data:
                return _Parser(data).header(path, size)
    except BitMTPError:
        raise
    except OSError as error:
        raise BitMTPError(f"cannot read {path}: {one_line(error)}") from error
    except (struct.error, OverflowError):
        end = "the end of the file" if size <= MAX_HEADER_BYTES else f"{MAX_HEADER_BYTES >> 20} MiB"
        raise BitMTPError(f"{path} is truncated or damaged: its header runs past {end}") from None
    except ValueError as error:
        raise BitMTPError(f"{path} is damaged: {one_line(error)}") from error


class _Parser:
    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.position = data, len(MAGIC)

    def header(self, path: Path, file_size: int) -> Header:
        if (version := self.number("I")) not in VERSIONS:
            raise BitMTPError(f"{path} has GGUF version {version}; little-endian files of versions 2 and 3 are read")
        tensor_count, key_count = self.count("tensors", MAX_ENTRIES), self.count("keys", MAX_ENTRIES)
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self.new_name(metadata)
            metadata[key] = self.value()
        tensors: dict[str, TensorInfo] = {}
        for _ in range(tensor_count):
            name = self.new_name(tensors)
            shape = self.numbers("Q", self.count("dimensions", 4, "I"))[::-1]
            tensors[name] = TensorInfo(shape, self.number("I"), self.number("Q"))
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise ValueError("general.alignment is not a power of two")
        start = self.position + -self.position % alignment
        placed = {name: tensor._replace(offset=start + tensor.offset) for name, tensor in tensors.items()}
        return Header(metadata, placed, alignment, file_size)

    def value(self) -> Any:
        if (kind := self.number("I")) == ARRAY:
            return self.values(self.number("I"), self.count("items in an array", MAX_ARRAY))
        [value] = self.values(kind, 1)
        return _shortest_decimal(value) if NUMBERS.get(kind) == "f" else value

    def values(self, kind: int, count: int) -> list[Any]:
        if kind not in (STRING, *NUMBERS):
            raise ValueError(f"a value has the unknown type {kind}")
        return self.strings(count) if kind == STRING else list(self.numbers(NUMBERS[kind], count))

    def strings(self, count: int) -> list[str]:
        """This loop runs for every token and merge."""
        data, end, length_at, strings = self.data, self.position, struct.Struct("<Q").unpack_from, []
        for _ in range(count):
            start = end + 8
            end = start + length_at(data, end)[0]
            if end > len(data):
                raise OverflowError
            strings.append(data[start:end].decode())
        self.position = end
        return strings

    def new_name(self, taken: dict[str, Any]) -> str:
        """Names appear in messages, so they hold nothing that a terminal would act on."""
        [name] = self.strings(1)
        if len(name) > MAX_NAME or not name.isprintable():
            raise ValueError(f"{name[:40]!r} is not a name")
        if name in taken:
            raise ValueError(f"it holds {name} twice")
        return name

    def count(self, what: str, limit: int, code: str = "Q") -> int:
        if (count := self.number(code)) > limit:
            raise ValueError(f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        numbers = layout.unpack_from(self.data, self.position)
        self.position += layout.size
        return numbers


def _shortest_decimal(value: float) -> float:
    """What a config said before it became a float32: 1e-6, and not 9.999999974752427e-07."""
    return float(str(np.float32(value)))
