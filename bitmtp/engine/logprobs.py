"""Log-probabilities of the model's own distribution, before temperature and cuts.

A row's values have the same bits whatever rows lie beside it, which `torch.log_softmax` does not promise.
"""

from types import ModuleType

import torch
from torch import Tensor

from bitmtp.engine.output import TokenLogprobs

MAX_LOGPROBS = 20  # alternatives for a token, as in OpenAI's API


def token_logprobs(kernels: ModuleType, logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """For several tokens of each row: their log-probabilities, and whether each is the row's top token."""
    top, probability = (found.T for found in kernels.top_tokens(logits, 1))
    # Clamped because a pass that only compiles leaves its tokens unwritten.
    chosen = logits.gather(1, torch.cat([top, tokens], 1).clamp(0, logits.shape[1] - 1))
    return chosen[:, 1:] - chosen[:, :1] + probability.log(), tokens == top


def rank_tokens(kernels: ModuleType, logits: Tensor, tokens: Tensor, count: int) -> Tensor:
    """[rows, 1 + count, 2]: the id and log-probability of each row's token, and then of its likeliest ones."""
    ids = torch.cat([tokens[:, None], logits.topk(min(count, logits.shape[1]), sorted=False).indices], 1)
    return torch.stack([ids.double(), token_logprobs(kernels, logits, ids)[0].double()], 2)


def read_logprobs(ranked: Tensor, count: int) -> list[TokenLogprobs]:
    """From `rank_tokens`, with the `count` likeliest alternatives. On a tie the lower id comes first."""
    found = []
    for (token, logprob), *others in ranked[:, : None if count else 1].tolist():
        best = sorted(others, key=lambda other: (-other[1], other[0]))[:count]
        found.append(TokenLogprobs(int(token), logprob, [(int(other), value) for other, value in best]))
    return found
