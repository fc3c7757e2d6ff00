"""From records to token ids with the replies marked, on every core, in bounded memory."""

import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from textwrap import shorten

import numpy as np
import pyarrow as pa
import xxhash
from tqdm import tqdm

from bitmtp.data.cache import SCHEMA, Examples, Notes, cache_key, cached
from bitmtp.data.conversations import RecordReader, plain
from bitmtp.data.formats import Numbered, Place, Record
from bitmtp.data.records import Records
from bitmtp.data.settings import MAX_SPLITS, Columns
from bitmtp.data.workers import parallel_map
from bitmtp.errors import BitMTPError
from bitmtp.models.chat import Chat
from bitmtp.models.messages import Conversation, Unusable
from bitmtp.models.template import ToolSupport, tools_as_text

log = logging.getLogger(__name__)
BATCH, BATCH_CHARACTERS = 1000, 1 << 20  # the most records, and about the most text, that a worker takes at once
Batch = list[tuple[Place, Record]]
Marked = tuple[list[int], list[bool]]  # token ids, and which of them are supervised
# How examples differ from what their records say at first sight. `Tally.counts` fills these in.
NOTICES = {
    "split_chats": "{split_chats:,} chats become {split_examples:,} examples, since a later prompt does not repeat the "
    "tokens of an earlier reply. That makes {tokens:,} tokens in all, in place of {unsplit_tokens:,}",
    "replies_over_limit": "{replies_over_limit:,} replies are only context, to keep long chats within data.max_splits",
    "lost_reasoning": "{lost_reasoning:,} replies are trained without their reasoning; model.thinking=true keeps it",
    "escaped": "{escaped:,} records spell special tokens, which are trained as ordinary text",
    "joined": "{joined:,} prompts are joined by their context, passage or choices",
}


@dataclass
class Tally:
    """What the user should hear about some records."""

    counts: Counter[str] = field(default_factory=Counter)
    faults: dict[str, list] = field(default_factory=dict)  # how many records, and the place of the first
    columns: dict[str, bool] = field(default_factory=dict)  # whether a usable record leaves each unused

    def drop(self, fault: str, count: int, first: Place) -> None:
        self.faults.setdefault(fault, [0, first])[0] += count

    def add(self, later: "Tally") -> None:
        self.counts.update(later.counts)
        for fault, (count, first) in later.faults.items():
            self.drop(fault, count, first)
        self.columns |= {name: unused or self.columns.get(name, False) for name, unused in later.columns.items()}


@dataclass(frozen=True)
class Encoder:
    chat: Chat
    columns: Columns
    max_length: int
    only_prompts: bool
    max_splits: int | None
    vocabulary: int | None

    def __call__(self, batch: Batch) -> tuple[pa.RecordBatch, Tally]:
        examples, tally = [], Tally()
        for place, record in batch:
            tally.columns = dict.fromkeys(record, False) | tally.columns
            reader, counts = RecordReader(record, self.columns), Counter(records=1)
            try:
                examples += self._examples(reader, counts)
            except Unusable as error:
                tally.drop(error.fault, 1, place)
            else:
                tally.counts.update(counts)
                tally.columns |= dict.fromkeys(reader.unused, True)
        return pa.RecordBatch.from_pylist(examples, SCHEMA), tally

    def _examples(self, reader: RecordReader, counts: Counter[str]) -> list[Record]:
        content = reader.read(self.only_prompts)
        text, is_document = json.dumps(content, sort_keys=True, default=str), isinstance(content, str)
        marked = self._windows(content) if isinstance(content, str) else self._chat_examples(content, counts)
        if self.vocabulary and (largest := max(max(ids) for ids, _ in marked)) >= self.vocabulary:
            raise Unusable(
                f"with the token {self.chat.backend.id_to_token(largest)}, which the model's embedding lacks"
            )
        counts["escaped"] += self.chat.escaped(content) != content
        counts["joined"] += bool(reader.joined)
        for total in ("tokens", "unsplit_tokens")[: 1 + is_document]:
            counts[total] += sum(len(ids) for ids, _ in marked)
        text_hash = xxhash.xxh64_intdigest(text.encode()) >> 1
        if is_document:  # its windows do not overlap, so one may be held out without the others
            hashes = [xxhash.xxh64_intdigest(b"", text_hash + index) >> 1 for index in range(len(marked))]
            return [{"ids": i, "in_reply": r, "hash": h, "part": 0} for (i, r), h in zip(marked, hashes, strict=True)]
        return [{"ids": i, "in_reply": r, "hash": text_hash, "part": part} for part, (i, r) in enumerate(marked)]

    def _chat_examples(self, conversation: Conversation, counts: Counter[str]) -> list[Marked]:
        """One through the last reply, and another wherever a reply and its prompt are no prefix of a later one."""
        examples: list[Marked] = []
        replies: list[int] = []  # in each
        for prompt, reply, lost_reasoning in self.chat.encode_replies(conversation):
            ids = prompt + reply
            if len(ids) > self.max_length:  # cut short, it would teach not to end a turn
                raise Unusable(f"longer than {self.max_length} tokens")
            if not prompt:
                raise Unusable("with an empty prompt")
            if not examples or examples[-1][0][: len(ids)] != ids:
                examples.append((ids, [False] * len(ids)))
                replies.append(0)
            examples[-1][1][len(prompt) : len(ids)] = [True] * len(reply)
            replies[-1] += 1
            if self.only_prompts:
                break
            counts["lost_reasoning"] += lost_reasoning
        counts["unsplit_tokens"] += len(examples[0][0])
        if len(examples) == 1:
            return examples
        # Their tokens grow with the square of a chat's length, so a long one keeps some that are evenly spread.
        kept = (
            np.linspace(0, len(examples) - 1, min(len(examples), self.max_splits or len(examples))).round().astype(int)
        )
        counts["replies_over_limit"] += sum(replies) - sum(replies[index] for index in kept)
        counts.update(split_chats=1, split_examples=len(kept))
        return [examples[index] for index in reversed(kept)]

    def _windows(self, document: str) -> list[Marked]:
        """Each token is a target once. A window starts with BOS or, for want of one, with the token before it."""
        chat, step = self.chat, self.max_length - 1
        if not chat.eos_ids or not step:
            raise Unusable("of plain text, which needs an EOS token and a data.max_length of at least 2")
        eos = chat.tokenizer.eos_token_id
        ids = [*chat.encode(chat.escaped(document)), chat.eos_ids[0] if eos is None else eos]
        windows = [(chat.opening or [ids[at]]) + ids[at + 1 : at + 1 + step] for at in range(0, len(ids) - 1, step)]
        if self.only_prompts:  # the model continues the first half of each
            windows = [window[: len(window) // 2] + ids[-1:] for window in windows]
            return [(window, [False] * (len(window) - 1) + [True]) for window in windows]
        return [(window, [False] + [True] * (len(window) - 1)) for window in windows]


def tokenize(
    records: Records,
    chat: Chat,
    max_length: int,
    only_prompts: bool = False,
    max_splits: int | None = MAX_SPLITS,
    vocabulary: int | None = None,
) -> Examples:
    """The usable examples. What is dropped, changed or left unused is reported. `vocabulary` is the embedding's."""
    corpus, options = records.corpus, (max_length, only_prompts, max_splits, vocabulary)
    key = cache_key(records.version, corpus.columns, records.sample, chat.fingerprint(), options)
    examples, notes = cached(key, partial(_encoded, records, Encoder(chat, corpus.columns, *options)))
    tally = Tally(Counter(notes["counts"]), notes["faults"], notes["columns"])
    report = "; ".join(f"{n:,} {fault} (first: {records.unit} {first})" for fault, (n, first) in tally.faults.items())
    for setting, name in corpus.columns.model_dump(exclude={"ignore"}).items():
        if name and tally.columns and plain(name) not in map(plain, tally.columns):
            raise BitMTPError(
                f"data.columns.{setting}={name} is none of the columns of {corpus}: {_names(tally.columns)}"
            )
    if examples is None:
        found = f": {report}. It has the columns {_names(tally.columns)}" if report else ""
        raise BitMTPError(f"{corpus} has no usable records{found}")
    if unused := [name for name, is_unused in tally.columns.items() if is_unused]:
        log.warning(f"Columns of {corpus} that are not used: {_names(unused)}")
    notices = tuple(notice.format_map(tally.counts) for name, notice in NOTICES.items() if tally.counts[name])
    for notice in notices:
        log.warning(f"In {corpus}, {notice}")
    if dropped := sum(count for count, _ in tally.faults.values()):
        log.warning(f"Dropped {dropped:,} of {dropped + tally.counts['records']:,} records of {corpus}: {report}")
    return replace(examples, notices=notices)


def texts(records: Records) -> Iterator[str]:
    """What a new tokenizer should learn from."""
    for _, record in records:
        try:
            content = RecordReader(record, records.corpus.columns).read()
            messages = [] if isinstance(content, str) else tools_as_text(content, ToolSupport()).messages
            found = [message[key] for message in messages for key in ("role", "content")] or [str(content)]
            yield from [text.encode().decode() for text in found]
        except (Unusable, UnicodeError):  # `tokenize` reports it
            continue


def _encoded(records: Records, encoder: Encoder, notes: Notes) -> Iterator[pa.RecordBatch]:
    total = Tally()
    with tqdm(desc=f"Tokenising {records.corpus}", unit=" examples", delay=2, mininterval=1) as bar:
        for examples, tally in parallel_map(encoder, _batches(iter(records)), "tokenising"):
            total.add(tally)
            bar.update(len(examples))
            yield examples
    notes |= vars(total)


def _batches(records: Numbered) -> Iterator[Batch]:
    batch, characters = [], 0
    for place, record in records:
        batch.append((place, record))
        characters += sum(len(value) for value in record.values() if isinstance(value, str))
        if len(batch) == BATCH or characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _names(columns: Iterable[str]) -> str:
    return shorten(", ".join(map(repr, columns)), 1000)
