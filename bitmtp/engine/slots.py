"""What the device knows of the request in each batch slot, and how the host changes it between passes."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bitmtp.engine.state import Choices, State
from bitmtp.kernels.operands import Sampler


class Batch(NamedTuple):
    """All that a pass knows about its sequences, but for what the KV cache holds."""

    state: State
    chain: Choices  # the pending tokens, then the drafts
    sampler: Sampler
    pages: Tensor
    contexts: Tensor  # the drafter's view of the last cached token


class SlotTable:
    """A tensor for each field of a NumPy record, with a row for each batch slot.

    They share one buffer of 32-bit words. Requests come and go at nearly every pass, and so it takes one copy.
    """

    def __init__(self, size: int, record: np.dtype, device: torch.device) -> None:
        stride, words = size + -size % 4, record.itemsize // 4  # Triton compiles anew for a misaligned field
        self._buffer = torch.zeros(stride * words, dtype=torch.int32, device=device)
        self._words_of = np.empty((size, words), np.int32)
        self.record, self.fields = record, {}
        for name, (field, offset, *_) in (record.fields or {}).items():
            first, count = offset // 4, field.itemsize // 4
            self._words_of[:, first : first + count] = stride * first + np.arange(size * count).reshape(size, count)
            own = self._buffer[stride * first : stride * first + size * count]
            self.fields[name] = own.view(getattr(torch, field.base.name)).view(size, *field.shape)

    def write(self, slots: list[int], records: np.ndarray) -> None:
        words, values = upload(np.stack([self._words_of[slots].ravel(), records.view(np.int32)]), self._buffer.device)
        self._buffer[words] = values

    def move(self, sources: list[int], targets: list[int]) -> None:
        old, new = upload(self._words_of[np.array([sources, targets])], self._buffer.device)
        self._buffer[new] = self._buffer[old]


class BatchSlots:
    def __init__(
        self, size: int, chain: int, pages: int, context: int, device: torch.device, step_device: torch.device
    ) -> None:
        """`chain`, `pages` and `context` are the lengths of those fields."""
        of_step: list[Any] = [(name, "i8") for name in State._fields]
        of_step += [(name, "f4" if "confidence" in name else "i8", (chain,)) for name in Choices._fields]
        of_model: list[Any] = [("seed", "i8"), *((name, "f4") for name in Sampler._fields[1:])]
        of_model += [("pages", "i4", (pages,)), ("contexts", "i1", (context,))]
        self._tables = SlotTable(size, np.dtype(of_step), step_device), SlotTable(size, np.dtype(of_model), device)
        self.write(list(range(size)), self.idle(size))

    def first(self, size: int) -> Batch:
        fields = {name: field[:size] for table in self._tables for name, field in table.fields.items()}
        state, chain, sampler = (
            kind._make(fields[name] for name in kind._fields) for kind in (State, Choices, Sampler)
        )
        return Batch(state, chain, sampler, fields["pages"], fields["contexts"])  # type: ignore[arg-type]

    def idle(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Records for `write`, of the step and of the model. These stand still after one token, on the scratch page."""
        of_step, of_model = (np.zeros(count, table.record) for table in self._tables)
        of_step["length"] = of_step["limit"] = of_model["top_k"] = of_model["top_p"] = 1
        return of_step, of_model

    def write(self, slots: list[int], records: tuple[np.ndarray, np.ndarray]) -> None:
        for table, its_records in zip(self._tables, records, strict=True):
            table.write(slots, its_records)

    def write_contexts(self, slots: list[int], contexts: list[Tensor]) -> None:
        field = self._tables[1].fields["contexts"]
        field[upload(np.array(slots), field.device)] = torch.stack(contexts)

    def move(self, sources: list[int], targets: list[int]) -> None:
        for table in self._tables:
            table.move(sources, targets)


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """By way of pinned memory, so that the host need not wait for the passes that are queued."""
    on_host = torch.from_numpy(values)
    return on_host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else on_host
