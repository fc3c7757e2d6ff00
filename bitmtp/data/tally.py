"""What the user should hear about a corpus: records dropped or changed, and columns left unused."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from textwrap import shorten

from bitmtp.data.conversations import plain
from bitmtp.data.formats import Place
from bitmtp.data.records import Records
from bitmtp.errors import BitMTPError

log = logging.getLogger(__name__)
# Each is given if its count is not zero.
NOTICES = {
    "split_chats": (
        "{split_chats:,} chats become {split_examples:,} examples, since their later prompts do not repeat an earlier "
        "reply's tokens. That adds {extra_tokens:,} tokens to {tokens:,}"
    ),
    "over_limit": "{over_limit:,} replies are only context, to keep long chats within data.max_splits",
    "lost_reasoning": "{lost_reasoning:,} replies are trained without their reasoning; model.thinking=true keeps it",
    "escaped": "{escaped:,} records spell special tokens, which are trained as ordinary text",
    "joined": "{joined:,} prompts are joined by their context, passage or choices",
}


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)  # over usable records
    faults: dict[str, list] = field(default_factory=dict)  # how many records have each, and the place of the first
    columns: dict[str, None] = field(default_factory=dict)  # an ordered set
    unused: dict[str, None] = field(default_factory=dict)  # those that some usable record leaves unused

    def drop(self, fault: str, count: int, first: Place) -> None:
        self.faults.setdefault(fault, [0, first])[0] += count

    def add(self, later: "Tally") -> None:
        self.counts.update(later.counts)
        self.columns |= later.columns
        self.unused |= later.unused
        for fault, (count, first) in later.faults.items():
            self.drop(fault, count, first)

    def notices(self) -> tuple[str, ...]:
        return tuple(notice.format_map(self.counts) for name, notice in NOTICES.items() if self.counts.get(name))

    def report(self, records: Records) -> None:
        """Raises if `data.columns` names a column that no record has, or if no record is usable."""
        corpus, usable, columns = records.corpus, self.counts.get("records", 0), _listed(self.columns)
        for setting, name in corpus.columns.model_dump(exclude={"ignore"}).items():
            if name and self.columns and plain(name) not in map(plain, self.columns):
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
