"""What the operations pass to each other. Rows of all sequences are flattened into one axis."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bitmtp.quant.packing import Weight

EXCLUDED = -1e30  # a score that never wins; finite, so that a softmax over nothing else stays free of NaN
LONGEST_MATCH = 8  # tokens of the text's end that the search for a copy compares
PAGE = 64  # slots in a page of the KV cache: whole chunks of attention, so that paging changes no sum
SCRATCH_PAGE = 0  # where idle batch slots and padding write
WINDOW_STEP = PAGE  # a sliding window moves by whole pages
CONCAT_EPS, MIN_CHANCE = 1e-9, 1e-30
TINY = 1e-6  # a temperature or top-p that float32 does not take for zero
COPY_BIAS = 2.0  # a hint starts out raised by about this much


class Activations(NamedTuple):
    """The input of a linear layer."""

    values: Tensor  # [rows, features]: int8 codes, or floats
    scales: Tensor | None  # fp32 [rows, 1], with int8 codes

    def select(self, rows: slice | Tensor) -> "Activations":
        return Activations(self.values[rows], None if self.scales is None else self.scales[rows])

    @classmethod
    def join(cls, parts: "Sequence[Activations]") -> "Activations":
        scales = [part.scales for part in parts if part.scales is not None]
        return cls(torch.cat([part.values for part in parts]), torch.cat(scales) if scales else None)


class Lookup(NamedTuple):
    """Rows of an embedding table, for an operation that fetches them itself."""

    table: Weight
    indices: Tensor


class NormQuant(NamedTuple):
    """How a row becomes the input of a linear layer: an optional RMS norm, then a cast."""

    gain: Tensor | None
    eps: float
    dtype: torch.dtype  # int8 quantises each row


class Rows(NamedTuple):
    """The rows of one pass, int64 [batch, width].

    A row writes its key and value to its slot, which the page table finds in the KV cache. It sees the slots up to
    its parent, and the `position - parent` slots that end at its own. For an ordinary row all three numbers are equal.
    A sequence's rows take consecutive slots. Prefill cuts prompts into segments, each a sequence of the batch.

    The rows of a tree instead see the earlier passes' slots, its root, and the rows that `ancestors` names, as if
    each lay at its position. Their `parents` equal their positions.
    """

    tokens: Tensor
    slots: Tensor
    positions: Tensor
    parents: Tensor
    pages: Tensor  # the page table, int32 [batch, pages]
    ancestors: Tensor | None = None  # bit r - 1 is set for each row r on the way from the root, the row's own included
    starts: Tensor | None = None  # a sliding window: the first slot seen, the same for all of a sequence's rows


class Accepted(NamedTuple):
    """The path of a tree that verification accepted."""

    rows: Tensor  # [batch, depths]: its row at each depth; 0 at the root and past its end
    last: Tensor  # [batch]: the deepest of them


class Cache(NamedTuple):
    """The paged KV cache."""

    layers: Tensor  # [layers, pages, 2 * kv_heads, PAGE, head_size]: the model's, then its drafter's
    angles: Tensor  # the rotary table
    tokens: Tensor  # int32 [pages, PAGE]: the text so far, in which drafting looks for copies


class Contexts(NamedTuple):
    """A drafter's view of tokens, as int8 [..., hidden size]."""

    rows: Tensor  # of each row of a pass
    newest: Tensor  # of each sequence's last cached token


class Selector(NamedTuple):
    """What a drafter adds to its candidates' logits."""

    previous: Tensor  # [vocabulary, rank]
    candidate: Tensor  # [vocabulary, rank]
    copy: Tensor  # [rank]: from a row's gate to how far it raises its copy hint


class Sampler(NamedTuple):
    """Each field is [batch]. A cut that is None is not made, nor is one at a `top_p` above 1."""

    seed: Tensor  # int64
    temperature: Tensor  # 0 is greedy
    top_k: Tensor | None
    top_p: Tensor | None


def lanes(count: int) -> int:
    """The power of two that holds this many values."""
    return 2 ** (count - 1).bit_length()
