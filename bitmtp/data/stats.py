"""Statistics to report about a corpus: records dropped or changed, and unused columns."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from textwrap import shorten

from bitmtp.data.conversations import normalize
from bitmtp.data.formats import Location
from bitmtp.data.records import Records
from bitmtp.errors import BitMTPError

log = logging.getLogger(__name__)
# Each warning is logged if the count of the same name is not zero.
NOTICES = {
    "split_chats": (
        "{split_chats:,} chats become {split_examples:,} examples, since their later prompts do not repeat an earlier "
        "reply's tokens. That adds {extra_tokens:,} tokens to {tokens:,}"
    ),
    "over_limit": "{over_limit:,} replies are only context and get no loss, to keep long chats within data.max_splits",
    "lost_reasoning": "{lost_reasoning:,} replies are trained without their reasoning; model.thinking=true keeps it",
    "escaped": "{escaped:,} records spell special tokens in their text; these are tokenised as ordinary text",
    "joined": "{joined:,} prompts are joined by their context, passage or choices",
}


@dataclass
class CorpusStats:
    counts: Counter[str] = field(default_factory=Counter)  # summed over the usable records
    faults: dict[str, list] = field(default_factory=dict)  # for each reason to drop: [count, first record's location]
    columns: dict[str, None] = field(default_factory=dict)  # an ordered set
    unused: dict[str, None] = field(default_factory=dict)  # the columns that some usable record does not use

    def drop(self, fault: str, count: int, first: Location) -> None:
        self.faults.setdefault(fault, [0, first])[0] += count

    def add(self, later: "CorpusStats") -> None:
        self.counts.update(later.counts)
        self.columns |= later.columns
        self.unused |= later.unused
        for fault, (count, first) in later.faults.items():
            self.drop(fault, count, first)

    def notices(self) -> tuple[str, ...]:
        return tuple(notice.format_map(self.counts) for name, notice in NOTICES.items() if self.counts.get(name))

    def report(self, records: Records) -> None:
        """Logs the warnings. Raises if `data.columns` names a column that no record has, or no record is usable."""
        corpus, usable, columns = records.corpus, self.counts.get("records", 0), _listed(self.columns)
        for setting, name in corpus.columns.model_dump(exclude={"ignore"}).items():
            if name and self.columns and normalize(name) not in map(normalize, self.columns):
                raise BitMTPError(f"data.columns.{setting}={name} is none of the columns of {corpus}: {columns}")
        faults = "; ".join(f"{n:,} {fault} (first: {records.unit} {at})" for fault, (n, at) in self.faults.items())
        if not usable:
            found = f": {faults}. It has the columns {columns}" if faults else ""
            raise BitMTPError(f"{corpus} has no usable records{found}")
        if self.unused:
            log.warning(f"Columns of {corpus} that are not used: {_listed(self.unused)}")
        for notice in self.notices():
            log.warning(f"In {corpus}, {notice}")
        if dropped := sum(count for count, _ in self.faults.values()):
            log.warning(f"Dropped {dropped:,} of {dropped + usable:,} records of {corpus}: {faults}")


def _listed(columns: Iterable[str]) -> str:
    return shorten(", ".join(map(repr, columns)), 1000)
