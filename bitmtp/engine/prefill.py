"""Batched and chunked prefill: one pass caches parts of several prompts.

Each chunk is padded to whole segments, which the kernels take for the sequences of a batch. A segment starts at a
multiple of its length, so a row has the same place in it, and the same bits, wherever its prompt was cut.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bitmtp.engine.drafter import DraftModel
from bitmtp.engine.graph import Capture
from bitmtp.engine.logprobs import rank_tokens
from bitmtp.engine.request import Decoding, RequestState, Scoring, context_row
from bitmtp.engine.slots import upload
from bitmtp.engine.transformer import HEAD_ROWS, Transformer
from bitmtp.kernels.operands import Activations, Cache, Rows
from bitmtp.kernels.reference import locate


class Chunk(NamedTuple):
    """The part of a prompt that one pass prefills."""

    request: RequestState
    start: int
    end: int
    first_row: int  # of the pass


class PrefillPass:
    def __init__(
        self, transformer: Transformer, drafter: DraftModel | None, cache: Cache, segments: int, table_width: int,
        capture: Capture,
    ) -> None:  # fmt: skip
        self._shape, self._table_width = (segments, transformer.kernels.SEGMENT), table_width
        self._transformer, self._pinned = transformer, transformer.device.type == "cuda"
        self._inputs = self._pack([]).to(transformer.device)
        self._run = capture(partial(_forward, transformer, drafter, cache, self._as_rows(self._inputs)))

    def launch(self, chunks: Sequence[Chunk]) -> None:
        """Also hands each request what it needs of the output."""
        self._inputs.copy_(self._pack(chunks), non_blocking=True)
        head_input, contexts = self._run()
        if any(isinstance(chunk.request, Scoring) for chunk in chunks):
            head_input = Activations.join([head_input])  # a copy, as the next pass overwrites the graph's output
        for request, start, end, first_row in chunks:
            wanted = slice(first_row + max(request.first_output - start, 0), first_row + end - start)
            if isinstance(request, Scoring) and request.first_output < end:
                request.outputs.append(head_input.select(wanted))
            elif isinstance(request, Decoding):
                if contexts is not None and start <= (row := context_row(request.prompt)) < end:
                    request.context = contexts[first_row + row - start].clone()
                if request.prompt_logprobs is not None and (following := request.prompt[start + 1 : end + 1]):
                    rows = head_input.select(slice(first_row, first_row + len(following)))
                    request.ranked_prompt += self._rank(rows, following, request.prompt_logprobs)

    def _rank(self, rows: Activations, following: list[int], count: int) -> Iterator[Tensor]:
        model = self._transformer
        tokens = upload(np.array(following), model.device).split(HEAD_ROWS)
        for block in zip(model.logits_in_blocks(rows), tokens, strict=True):
            yield rank_tokens(model.kernels, *block, count).to("cpu", non_blocking=True)

    def _pack(self, chunks: Sequence[Chunk]) -> Tensor:
        """The tokens, slots and page tables, in one tensor that reaches the device in one copy."""
        segments, length = self._shape
        words = segments * (2 * length + self._table_width // 2)
        packed = torch.empty(words, dtype=torch.int64, pin_memory=self._pinned)
        packed.numpy().fill(0)  # segments left over write to the scratch page
        rows = self._as_rows(packed)
        tokens, slots, pages = rows.tokens.numpy().reshape(-1), rows.slots.numpy(), rows.pages.numpy()
        slots += np.arange(length)
        for request, start, end, first_row in chunks:
            tokens[first_row : first_row + end - start] = request.prompt[start:end]
            starts = np.arange(start, end, length)
            own = slice(first_row // length, first_row // length + len(starts))
            slots[own] += starts[:, None]
            pages[own, : len(request.pages)] = request.pages
        return packed

    def _as_rows(self, packed: Tensor) -> Rows:
        segments, length = self._shape
        tokens, slots = packed[: 2 * segments * length].view(2, segments, length)
        return Rows(tokens, slots, slots, slots, packed[2 * segments * length :].view(torch.int32).view(segments, -1))


def _forward(
    transformer: Transformer, drafter: DraftModel | None, cache: Cache, rows: Rows
) -> tuple[Activations, Tensor | None]:
    """Each row's input to the head, and its context for the drafter."""
    cache.tokens[locate(rows.pages, rows.slots)] = rows.tokens.int()
    stream = transformer.forward(rows, cache, prefill=True)
    head_input = transformer.head_input(stream)
    return head_input, drafter.read(stream.taps, head_input, rows, cache, prefill=True) if drafter else None
