"""Log-probabilities of continuations, from the rows that prefill computed for them."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from bitmtp.engine.logprobs import token_logprobs
from bitmtp.engine.request import Scoring
from bitmtp.engine.slots import upload
from bitmtp.engine.transformer import HEAD_ROWS, Transformer
from bitmtp.kernels.operands import Activations

Likelihood = tuple[float, bool]  # a continuation's log-probability, and whether greedy decoding would give it


def take_outputs(requests: Sequence[Scoring]) -> Activations:
    """Their inputs to the head, which they then no longer hold."""
    rows = Activations.join([part for request in requests for part in request.outputs])
    for request in requests:
        request.outputs.clear()
    return rows


def score(transformer: Transformer, finishing: Iterable[Scoring]) -> dict[int, Likelihood]:
    """By the keys of their `continuations`. Results stay on the device until all requests are done."""
    launched = [(group, _token_scores(transformer, group)) for group in _groups(finishing)]
    found: dict[int, Likelihood] = {}
    for group, scores in launched:
        for request, own in zip(group, scores.double().cpu().split([r.output_rows for r in group], 1), strict=True):
            log_probabilities, greedy = own.numpy()
            likelihoods = zip(log_probabilities.sum(0).tolist(), greedy.all(0).tolist(), strict=True)
            found |= zip(request.continuations, likelihoods, strict=False)  # the rest are padding
    return found


def _groups(finishing: Iterable[Scoring]) -> Iterator[list[Scoring]]:
    """Each has rows enough to fill the head's matmul."""
    group, rows = [], 0
    for request in finishing:
        group.append(request)
        if (rows := rows + request.output_rows) >= 4 * HEAD_ROWS:
            yield group
            group, rows = [], 0
    if group:
        yield group


def _token_scores(transformer: Transformer, group: list[Scoring]) -> Tensor:
    """[2, rows, continuations]: each token's log-probability, and whether it is its row's top token."""
    continuations = [list(request.continuations.values()) for request in group]
    most = max(map(len, continuations))
    padded = [own + own[:1] * (most - len(own)) for own in continuations]
    targets = upload(np.concatenate(padded, axis=1).T.copy(), transformer.device)
    blocks = zip(transformer.logits_in_blocks(take_outputs(group)), targets.split(HEAD_ROWS), strict=True)
    return torch.cat([torch.stack(token_logprobs(transformer.kernels, *block)) for block in blocks], 1)
