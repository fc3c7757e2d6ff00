"""Every operation in PyTorch: the definition that the Triton and Numba kernels must meet.

A row's result must not depend on the rows beside it, or speculative decoding would differ from plain
decoding. PyTorch orders its sums by shape, so we sum in float64, where the order vanishes on rounding to
fp32; for int8 x ternary those sums are exact. Prefill stays in fp32, and takes one segment at a time instead, so
that no shape depends on what else the pass holds.

Linear layers return fp32 partial sums [parts, rows, features], which the next operation adds up.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, groupby
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bitmtp.kernels.noise import random_bits
from bitmtp.kernels.operands import (
    CONCAT_EPS,
    COPY_BIAS,
    EXCLUDED,
    LONGEST_MATCH,
    MIN_CHANCE,
    PAGE,
    TINY,
    Accepted,
    Activations,
    Cache,
    Contexts,
    Lookup,
    NormQuant,
    Rows,
    Sampler,
    Selector,
    lanes,
)
from bitmtp.quant.activations import to_int8
from bitmtp.quant.packing import PackedMatrix, Weight, dense, slabs
from bitmtp.quant.shortlist import Shortlist

SEGMENT = 16  # rows; prefill pads each prompt to whole segments
CACHED_WEIGHTS = 1 << 20  # unpacked at a time, so that they stay in the processor's cache


def prepare(weight: Weight, norm_quant: NormQuant) -> Weight:
    """A matrix in the form that `linear` reads fastest, given the type of its inputs."""
    return weight


def compile_ahead(run: Callable[[], object]) -> None:
    """Compile the operations that `run` calls. It must have no effect that matters, as they may or may not run."""
    run()


def embed(table: Weight, tokens: Tensor) -> Tensor:
    return dense(table[tokens.flatten()]).float()


def linear(x: Activations, weight: Weight | Shortlist, prefill: bool) -> Tensor:
    values = x.values.to(_precision(prefill))
    if isinstance(weight, PackedMatrix):
        out = _product(values, weight.shape, lambda rows: weight[rows].unpack().dense(values.dtype), prefill)
    elif isinstance(weight, Shortlist):
        out = _product(values, weight.shape, lambda rows: weight.codes[rows].to(values.dtype), prefill) * weight.scales
    elif prefill:
        out = _product(x.values, weight.shape, lambda rows: weight[rows], prefill)
    else:  # row by row: float64 would slow plain decoding, the baseline of every speed-up
        out = torch.cat([F.linear(row, weight) for row in x.values.split(1)])
    return (out if x.scales is None else out * x.scales).float()[None]


def refine(rough: Tensor, leaders: Tensor, x: Activations, head: Tensor, errors: Tensor) -> None:
    """Among logits from a `Shortlist`, make exact all that might reach the exact logit of their row's leader."""
    for logits, leader, values in zip(rough, leaders, x.values.double(), strict=True):
        logits[leader] = head[leader].double() @ values
        rivals = logits + values.norm() * errors > logits[leader]
        logits[rivals] = (head[rivals].double() @ values).float()


def add_residual(hidden: Tensor, update: Tensor | None, norm_quant: NormQuant) -> Activations:
    """Add the last layer's output to `hidden`, in place, and prepare the next layer's input."""
    if update is not None:
        hidden += update.sum(0)
    return _norm_quant(hidden.double(), norm_quant)


def gate(x: Activations, weight: Weight, activation: str, norm_quant: NormQuant, prefill: bool) -> Activations:
    """`weight` holds the gates' rows, then the ups'."""

    def gated(rows: Tensor) -> Tensor:
        gates, ups = rows.to(_precision(prefill)).chunk(2, -1)
        return (F.silu(gates) if activation == "silu" else gates.relu().square_()).mul_(ups)

    return _norm_quant(_by_segment(gated, linear(x, weight, prefill)[0], prefill), norm_quant)


def locate(pages: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """Each slot's page, and its offset in that page."""
    return pages.gather(1, slots // PAGE), slots % PAGE


def rotate(qkv: Tensor, gains: Tensor | None, eps: float, angles: Tensor, rows: Rows, cache: Tensor) -> Tensor:
    """Norm and rotate queries and keys, store keys and values, and return queries [rows, heads, size].

    gains: [2, size] for queries and keys. angles: [positions, 2, size / 2], cosines then sines.
    cache: [pages, 2 * kv_heads, PAGE, size], keys then values.
    """
    kv_heads, size = cache.shape[1] // 2, cache.shape[3]
    heads = qkv.sum(0, dtype=torch.float64).view(*rows.slots.shape, -1, size)
    queries, keys, values = heads.tensor_split([-2 * kv_heads, -kv_heads], dim=2)
    if gains is not None:
        queries, keys = _rms_norm(queries, gains[0], eps), _rms_norm(keys, gains[1], eps)
    cos, sin = angles[rows.positions, :, None].unbind(2)

    def turn(x: Tensor) -> Tensor:
        low, high = x.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    page, offset = locate(rows.pages, rows.slots)
    cache[page, :, offset] = torch.cat([turn(keys), values], 2).to(cache.dtype)
    return turn(queries).flatten(0, 1).to(cache.dtype)


def store_kv(
    kv: Tensor, gains: Tensor, eps: float, angles: Tensor, rows: Rows, layers: Tensor,
    rotate: Callable[..., Tensor] = rotate,
) -> None:  # fmt: skip
    """`rotate` without queries, for several layers at once: `kv` holds their features side by side."""
    for own, own_gains, cache in zip(kv.chunk(len(layers), 2), gains, layers, strict=True):
        rotate(own, own_gains, eps, angles, rows, cache)


def visible(key_slots: Tensor, slots: Tensor, positions: Tensor, parents: Tensor) -> Tensor:
    """Which key slots a row attends to: see `Rows`. The arguments broadcast."""
    in_own_block = (key_slots <= slots) & (key_slots > slots - (positions - parents))
    return (key_slots <= parents) | in_own_block


def seen_slots(key_slots: Tensor, rows: Rows) -> Tensor:
    """[batch, width, keys]."""
    if rows.ancestors is not None:
        row = key_slots - rows.slots[:, :1, None]
        return (row <= 0) | (rows.ancestors[..., None] >> (row - 1).clamp(0, 62) & 1).bool()
    seen = visible(key_slots, *(x[..., None] for x in (rows.slots, rows.positions, rows.parents)))
    return seen if rows.starts is None else seen & (key_slots >= rows.starts[..., None])


def attend(queries: Tensor, rows: Rows, cache: Tensor, norm_quant: NormQuant, prefill: bool) -> Activations:
    dtype, ends = _precision(prefill), (rows.slots[:, -1] + 1).tolist()
    masks = seen_slots(torch.arange(max(ends), device=cache.device), rows)
    queries = queries.to(dtype).unflatten(0, rows.slots.shape).transpose(1, 2)
    tables, mixed = rows.pages[:, : -(-max(ends) // PAGE)].tolist(), []
    for pages, indices in groupby(range(len(ends)), tables.__getitem__):  # a prompt's segments share one copy
        stored = cache.transpose(0, 1)[:, pages].flatten(1, 2).to(dtype)
        for index in indices:
            keys, values = stored[None, :, : ends[index]].chunk(2, 1)
            mask = masks[index, :, : ends[index]]
            mixed.append(F.scaled_dot_product_attention(queries[index, None], keys, values, mask, enable_gqa=True))
    return _norm_quant(torch.cat(mixed).transpose(1, 2).flatten(2).flatten(0, 1), norm_quant)


def perturb(logits: Tensor, positions: Tensor, sampler: Sampler) -> Tensor:
    """Scores whose top token is a sample: Gumbel noise, keyed by seed and position, on what the cuts leave.

    As in Transformers, top-p divides the mass that top-k leaves. Ties at a cut are kept.
    """
    logits = logits.double().unflatten(0, positions.shape)
    temperature = sampler.temperature[:, None, None]
    tokens = torch.arange(logits.shape[2], device=logits.device)
    uniform = (random_bits(sampler.seed[:, None, None], positions[..., None], tokens).double() + 0.5) / 2**32
    scores = logits - temperature * uniform.neg_().log1p_().neg_().log_()
    if sampler.top_k is not None:
        counts = sampler.top_k.long()[:, None, None].expand(*positions.shape, 1)
        logits = logits.masked_fill(logits < logits.topk(int(counts.max())).values.gather(2, counts - 1), EXCLUDED)
    if sampler.top_p is not None:
        ordered = logits.topk(int((logits > EXCLUDED).sum(2).max())).values
        shares = (ordered / temperature.clamp(min=TINY)).softmax(2)
        needed = shares.cumsum(2) - shares < sampler.top_p[:, None, None]
        logits = logits.masked_fill(logits < ordered.gather(2, needed.sum(2, keepdim=True) - 1), EXCLUDED)
    return scores.masked_fill_(logits == EXCLUDED, EXCLUDED).flatten(0, 1).float()


def top_tokens(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """[count, rows]: each row's best tokens, the lowest id first on a tie, and their probabilities.

    Only drafts use the runners-up, so a faster form may now and then miss one.
    """
    if count > 2:  # a drafter's candidates, for which neither ties nor last digits matter
        confidence, tokens = scores.softmax(-1).topk(count)
        return tokens.T.contiguous(), confidence.T.contiguous()
    tokens = scores.argmax(-1, keepdim=True)
    if count == 2:
        tokens = torch.cat([tokens, scores.scatter(1, tokens, -torch.inf).argmax(-1, keepdim=True)], 1)
    return tokens.T.contiguous(), scores.double().softmax(-1).gather(1, tokens).T.float().contiguous()


def commit(cache: Cache, rows: Rows, accepted: Accepted, tokens: Tensor, contexts: Contexts | None) -> None:
    """Move the accepted path's keys and values to their positions, and note its new `tokens` and its last context."""
    cached = rows.slots[:, :1]
    targets = cached + torch.arange(tokens.shape[1], device=tokens.device)
    if rows.ancestors is not None:
        moves = accepted.rows.nonzero(as_tuple=True)
        old_page, old_offset = (index[moves] for index in locate(rows.pages, cached + accepted.rows))
        page, offset = (index[moves] for index in locate(rows.pages, targets))
        cache.layers[:, page, :, offset] = cache.layers[:, old_page, :, old_offset]
    cache.tokens[locate(rows.pages, targets + 1)] = tokens.int()
    if contexts is not None:
        by_sequence = contexts.rows.unflatten(0, rows.slots.shape)
        contexts.newest.copy_(by_sequence.take_along_dim(accepted.last[:, None, None], 1)[:, 0])


def find_copies(texts: Tensor, pages: Tensor, newest: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`copies_in`, for texts in the pages of the KV cache."""
    return copies_in(texts[pages[:, : int(newest.max()) // PAGE + 1]].flatten(1), newest, count)


def copies_in(texts: Tensor, newest: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For each text up to its position `newest`: `count` tokens that followed the latest longest match of its end.

    Also gives the match's length. A match that reaches the end repeats, and without one the newest token does.
    """
    texts, newest = F.pad(texts, (LONGEST_MATCH, 0), value=-1), newest[:, None]
    ends = torch.arange(texts.shape[1] - LONGEST_MATCH, device=texts.device)
    matching, lengths = ends < newest, torch.zeros_like(ends)
    for shifted in (texts[:, LONGEST_MATCH - step :][:, : len(ends)] for step in range(LONGEST_MATCH)):
        matching = matching & (shifted == shifted.gather(1, newest))
        lengths = lengths + matching
    best = (lengths * len(ends) + ends * (ends < newest)).amax(1, keepdim=True)
    end = torch.where(newest > 0, best % len(ends), -1)
    following = end + 1 + torch.arange(count, device=texts.device) % (newest - end)
    return texts.gather(1, LONGEST_MATCH + following).long(), best[:, 0] // len(ends)


def norm_concat(parts: Sequence[Tensor | Lookup], centres: Tensor | None) -> Activations:
    """Rows of one size, each less its centre and RMS-normed, side by side as one int8 input."""
    rows = [embed(*part) if isinstance(part, Lookup) else part for part in parts]
    return Activations(*to_int8(side_by_side(rows, centres)))


def side_by_side(parts: Sequence[Tensor], centres: Tensor | None) -> Tensor:
    stacked = torch.stack([part.float() for part in parts], -2)
    stacked = stacked if centres is None else stacked - centres
    return F.rms_norm(stacked, stacked.shape[-1:], eps=CONCAT_EPS).flatten(-2)


def copy_amounts(gates: Tensor, copy: Tensor) -> Tensor:
    return F.softplus((gates * copy).sum(-1) + COPY_BIAS)


def raise_hints(logits: Tensor, gates: Tensor, selector: Selector, hints: Tensor, matched: Tensor) -> None:
    """In place. `gates` are partial sums, `hints` is [batch, drafts], and `matched` is [batch]."""
    amounts = copy_amounts(gates.sum(0), selector.copy).view_as(hints) * (matched > 0)[:, None]
    logits.scatter_add_(1, hints.view(-1, 1), amounts.view(-1, 1))


def pair_scores(gates: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
    """[..., previous, candidates], from their vectors: what each previous token adds to each candidate's logit."""
    return F.silu(previous + gates[..., None, :]) @ candidates.mT


def rescore_candidates(
    tokens: Tensor, confidence: Tensor, gates: Tensor, selector: Selector, newest: Tensor
) -> tuple[Tensor, Tensor]:
    """From `top_tokens` of a block, and the token before it in `newest`, [batch, drafts].

    Gives the candidates, [batch, drafts x candidates], and the chance of each after each candidate of the row before,
    [batch, drafts x candidates x candidates].
    """
    tokens, confidence = (x.T.unflatten(0, newest.shape) for x in (tokens, confidence))
    previous = torch.cat([newest[:, :1, None].expand_as(tokens[:, :1]), tokens[:, :-1]], 1)
    vectors = selector.previous[previous].float(), selector.candidate[tokens].float()
    chances = pair_chances(confidence, pair_scores(gates.sum(0).unflatten(0, newest.shape), *vectors))
    return tokens.flatten(1), chances.flatten(1)


def pair_chances(confidence: Tensor, scores: Tensor) -> Tensor:
    """The selector shares out the candidates' mass anew."""
    confidence = confidence[..., None, :]
    return (confidence.clamp(min=MIN_CHANCE).log() + scores).softmax(-1) * confidence.sum(-1, keepdim=True)


def for_each_sequence(
    function: Callable[..., Any], constants: object, inputs: Sequence[Any], outputs: Sequence[Any], warps: int = 0
) -> None:
    """Call `function(*inputs, constants)` on each sequence's part, on the host, and write what it returns.

    Inputs and outputs are named tuples of contiguous tensors, [batch] or [batch, size]. The function sees
    vectors padded with zeros to a power of two.
    """

    def padded(field: Tensor) -> np.ndarray:
        missing = lanes(field.shape[1]) - field.shape[1] if field.dim() == 2 else 0
        return (F.pad(field, (0, missing)) if missing else field).numpy(force=True)

    by_sequence = [map(type(record), *map(padded, record)) for record in inputs]
    results = [function(*records, constants) for records in zip(*by_sequence, strict=True)]
    for field, *values in zip(chain(*outputs), *(chain(*records) for records in results), strict=True):
        stacked = np.array(values)
        field.copy_(torch.from_numpy(stacked[:, : field.shape[1]] if field.dim() == 2 else stacked))


def _precision(prefill: bool) -> torch.dtype:
    return torch.float32 if prefill else torch.float64


def _by_segment(function: Callable[[Tensor], Tensor], rows: Tensor, prefill: bool) -> Tensor:
    if not prefill:
        return function(rows)
    padded = F.pad(rows, (0, 0, 0, missing)) if (missing := -len(rows) % SEGMENT) else rows
    return torch.cat([function(segment) for segment in padded.split(SEGMENT)])[: len(rows)]


def _product(values: Tensor, shape: Sequence[int], unpack: Callable[[slice], Tensor], prefill: bool) -> Tensor:
    multipliers = (partial(F.linear, weight=unpack(rows)) for rows in slabs(shape, CACHED_WEIGHTS))
    return torch.cat([_by_segment(multiply, values, prefill) for multiply in multipliers], -1)


def _rms_norm(values: Tensor, gain: Tensor, eps: float) -> Tensor:
    return values * (values.square().mean(-1, keepdim=True) + eps).rsqrt() * gain


def _norm_quant(values: Tensor, norm_quant: NormQuant) -> Activations:
    if norm_quant.gain is not None:
        values = _rms_norm(values, norm_quant.gain, norm_quant.eps)
    if norm_quant.dtype == torch.int8:
        return Activations(*to_int8(values))
    return Activations(values.to(norm_quant.dtype), None)
