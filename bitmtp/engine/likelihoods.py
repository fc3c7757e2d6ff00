"""Log-probabilities of continuations, from the rows that prefill computed for them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from bitmtp.engine.request import Scoring
from bitmtp.engine.slots import upload
from bitmtp.engine.transformer import Transformer
from bitmtp.kernels.operands import Activations

HEAD_ROWS = 512  # at a time: logits are the largest activations
Likelihood = tuple[float, bool]  # a continuation's log-probability, and whether greedy decoding would give it


def logits_in_blocks(transformer: Transformer, requests: Sequence[Scoring]) -> Iterator[Tensor]:
    rows = Activations.join([part for request in requests for part in request.outputs])
    for request in requests:
        request.outputs.clear()
    for start in range(0, len(rows.values), HEAD_ROWS):
        yield transformer.logits(rows.select(slice(start, start + HEAD_ROWS)), prefill=True)


def score(
    transformer: Transformer, finishing: Iterable[Scoring], continuations: Mapping[Scoring, list[list[int]]]
) -> dict[Scoring, list[Likelihood]]:
    """A request may have several continuations of one length. Its results stay on the device until all are done."""
    launched = [(group, _token_scores(transformer, group, continuations)) for group in _groups(finishing)]
    found = {}
    for group, scores in launched:
        on_host, first = scores.double().numpy(force=True), 0
        for request in group:
            count, length = len(continuations[request]), len(continuations[request][0])
            log_probabilities, greedy = on_host[:, first : first + length, :count]
            found[request] = list(zip(log_probabilities.sum(0).tolist(), greedy.all(0).tolist(), strict=True))
            first += length
    return found


def _groups(finishing: Iterable[Scoring]) -> Iterator[list[Scoring]]:
    """Each has rows enough to fill the head's matmul."""
    group, rows = [], 0
    for request in finishing:
        group.append(request)
        if (rows := rows + len(request.prompt) - request.first_output) >= 4 * HEAD_ROWS:
            yield group
            group, rows = [], 0
    if group:
        yield group


def _token_scores(
    transformer: Transformer, group: list[Scoring], continuations: Mapping[Scoring, list[list[int]]]
) -> Tensor:
    """[2, rows, continuations]: each token's log-probability, and whether it is its row's top token."""
    most = max(len(continuations[request]) for request in group)
    padded = [own + own[:1] * (most - len(own)) for own in map(continuations.__getitem__, group)]
    targets = upload(np.concatenate(padded, axis=1).T.copy(), transformer.device)
    blocks = []
    for logits, tokens in zip(logits_in_blocks(transformer, group), targets.split(HEAD_ROWS), strict=True):
        top, probability = (found.T for found in transformer.kernels.top_tokens(logits, 1))
        blocks.append(
            torch.stack([logits.gather(1, tokens) - logits.gather(1, top) + probability.log(), tokens == top])
        )
    return torch.cat(blocks, 1)
