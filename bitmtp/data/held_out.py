"""Which examples validation takes from the training data."""

import numpy as np

from bitmtp.data.cache import Examples
from bitmtp.data.settings import AUTO, DataSettings
from bitmtp.errors import BitMTPError

AUTO_SHARE, AUTO_FEWEST, AUTO_MOST = 0.02, 4, 256
AUTO_FROM = 64  # distinct examples: fewer cannot spare any


def held_out_count(settings: DataSettings, examples: Examples) -> int:
    share, distinct = settings.validation, len(np.unique(examples.hashes()))
    if share == AUTO and distinct >= AUTO_FROM:
        return min(max(round(AUTO_SHARE * distinct), AUTO_FEWEST), AUTO_MOST)
    if not isinstance(share, float):
        return 0
    count = max(round(share * distinct), 1)
    if count >= distinct:
        raise BitMTPError(f"data.validation={share:g} leaves none of the {distinct:,} distinct examples to train on")
    return count


def split(examples: Examples, count: int) -> tuple[Examples, Examples | None]:
    """Examples to train on, and those of `count` other records, of which no copy is among the first.

    Those with the lowest hashes are held out, so runs that differ in seed, model or order of records share them.
    """
    if not count:
        return examples, None
    hashes = examples.hashes()
    is_held = hashes <= np.unique(hashes)[count - 1]
    held = np.flatnonzero(is_held)
    _, first_copies = np.unique(np.stack([hashes, examples.column("part")], 1)[held], axis=0, return_index=True)
    return examples.select(np.flatnonzero(~is_held)), examples.select(held[first_copies])
