"""What the engine knows about each sequence of a batch. It lives on the device and changes in place."""

from collections.abc import Sequence

import torch


class State:
    """`tokens` holds, in order: tokens whose keys are cached, pending tokens, and drafts to verify.

    The pending count is `length - cached`, so the paper's alignment (committed = cached + pending) cannot
    be broken, and is at least one. Whatever lies further on, here or in the cache, is scratch.
    """

    def __init__(self, batch: int, capacity: int, most_drafts: int, device: torch.device) -> None:
        self.tokens = torch.zeros(batch, capacity, dtype=torch.int64, device=device)
        self.counters = torch.zeros(4, batch, 1, dtype=torch.int64, device=device)
        self.cached, self.length, self.drafts, self.limit = self.counters
        self.draft_confidence = torch.zeros(batch, most_drafts, device=device)

    def load(self, prompts: Sequence[Sequence[int]], limits: Sequence[int]) -> None:
        """Start afresh. A sequence stands still once its length reaches its limit."""
        for row, prompt in zip(self.tokens, prompts, strict=True):
            row[: len(prompt)] = torch.tensor(prompt)
        zeros = [0] * len(prompts)
        self.counters.copy_(torch.tensor([zeros, [len(prompt) for prompt in prompts], zeros, limits])[..., None])
        self.draft_confidence.zero_()
