"""Choosing the training examples to hold out for validation."""

import numpy as np

from bitmtp.data.cache import Examples
from bitmtp.data.settings import AUTO, DataSettings
from bitmtp.errors import BitMTPError

AUTO_FRACTION, AUTO_MIN, AUTO_MAX = 0.02, 4, 256
AUTO_THRESHOLD = 64  # with fewer distinct examples, nothing is held out


def held_out_count(settings: DataSettings, examples: Examples) -> int:
    share, distinct = settings.validation, len(np.unique(examples.hashes()))
    if share == AUTO and distinct >= AUTO_THRESHOLD:
        return min(max(round(AUTO_FRACTION * distinct), AUTO_MIN), AUTO_MAX)
    if not isinstance(share, float):
        return 0
    count = max(round(share * distinct), 1)
    if count >= distinct:
        raise BitMTPError(f"data.validation={share:g} leaves none of the {distinct:,} distinct examples to train on")
    return count


def split(examples: Examples, count: int) -> tuple[Examples, Examples | None]:
    """Returns the training examples, and the examples of `count` held-out records. No duplicate is in both.

    The records with the lowest hashes are held out, so the split does not depend on the seed, model or record order.
    """
    if not count:
        return examples, None
    hashes = examples.hashes()
    is_held = hashes <= np.unique(hashes)[count - 1]
    held = np.flatnonzero(is_held)
    _, first_copies = np.unique(np.stack([hashes, examples.column("part")], 1)[held], axis=0, return_index=True)
    return examples.select(np.flatnonzero(~is_held)), examples.select(held[first_copies])
