"""Tokenising records into examples with their replies marked, on all cores and in bounded memory."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import pyarrow as pa
import xxhash
from tqdm import tqdm

from bitmtp.data.cache import SCHEMA, Examples, Notes, cache_key, cached
from bitmtp.data.conversations import RecordReader
from bitmtp.data.formats import Location, Numbered, Record
from bitmtp.data.records import Records
from bitmtp.data.settings import MAX_SPLITS, Columns
from bitmtp.data.stats import CorpusStats
from bitmtp.data.workers import parallel_map, reporting_dead_workers
from bitmtp.models.chat import Chat, Reply
from bitmtp.models.messages import Conversation, Unusable
from bitmtp.models.template import ToolSupport, tools_as_text

BATCH, BATCH_CHARACTERS = 1000, 1 << 20  # a worker's batch ends at either limit
Batch = list[tuple[Location, Record]]


class Example(NamedTuple):
    ids: list[int]
    in_reply: list[bool]


@dataclass(frozen=True)
class Encoder:
    chat: Chat
    columns: Columns
    max_length: int
    only_prompts: bool
    max_splits: int | None
    vocabulary: int | None

    def __call__(self, batch: Batch) -> tuple[pa.RecordBatch, CorpusStats]:
        rows, stats = [], CorpusStats()
        for location, record in batch:
            stats.columns |= dict.fromkeys(record)
            try:
                rows += self._rows(RecordReader(record, self.columns), stats)
            except Unusable as error:
                stats.drop(error.fault, 1, location)
        return pa.RecordBatch.from_pylist(rows, SCHEMA), stats

    def _rows(self, reader: RecordReader, stats: CorpusStats) -> list[Record]:
        content = reader.read(self.only_prompts)
        escaped, text = self.chat.escaped(content), json.dumps(content, sort_keys=True, default=str).encode()
        if isinstance(content, str):
            examples = self._windows(escaped)
            counts = {"tokens": sum(len(example.ids) for example in examples)}
        else:
            examples, counts = self._chat_examples(content)
        if self.vocabulary and (largest := max(max(example.ids) for example in examples)) >= self.vocabulary:
            token = self.chat.backend.id_to_token(largest)
            raise Unusable(f"with the token {token}, which the model's embedding lacks")
        stats.counts.update(counts | {"records": 1, "escaped": escaped != content, "joined": reader.joined})
        stats.unused |= dict.fromkeys(reader.unused)
        text_hash = xxhash.xxh64_intdigest(text) >> 1
        rows = [example._asdict() | {"hash": text_hash, "part": part} for part, example in enumerate(examples)]
        if isinstance(content, str):  # a document's windows do not overlap, so each can be held out separately
            return [row | {"hash": xxhash.xxh64_intdigest(b"", text_hash + row["part"]) >> 1} for row in rows]
        return rows

    def _chat_examples(self, conversation: Conversation) -> tuple[list[Example], dict[str, int]]:
        """One example for the whole chat, and another for each reply whose tokens a later prompt does not repeat."""
        examples: list[Example] = []
        replies: list[list[Reply]] = []  # of each example
        for reply in islice(self.chat.encode_replies(conversation), 1 if self.only_prompts else None):
            ids = reply.prompt_ids + reply.ids
            if len(ids) > self.max_length:  # truncating it would teach the model not to end its turn
                raise Unusable(f"longer than {self.max_length} tokens")
            if not examples or examples[-1].ids[: len(ids)] != ids:
                examples.append(Example(ids, [False] * len(ids)))
                replies.append([])
            examples[-1].in_reply[len(reply.prompt_ids) : len(ids)] = [True] * len(reply.ids)
            replies[-1].append(reply)
        # The examples' total size is quadratic in the chat's length, so keep only an evenly spread subset.
        count = min(len(examples), self.max_splits or len(examples))
        kept = [index * (len(examples) - 1) // max(count - 1, 1) for index in reversed(range(count))]
        supervised = [reply for index in kept for reply in replies[index]]
        counts = {
            "tokens": len(examples[0].ids),
            "over_limit": sum(map(len, replies)) - len(supervised),
            "lost_reasoning": 0 if self.only_prompts else sum(reply.lost_reasoning for reply in supervised),
        }
        if count > 1:
            extra_tokens = sum(len(examples[index].ids) for index in kept[:-1])
            counts |= {"split_chats": 1, "split_examples": count, "extra_tokens": extra_tokens}
        return [examples[index] for index in kept], counts

    def _windows(self, document: str) -> list[Example]:
        """Splits a document so that each token is a target once. Windows start with BOS, or else the previous token."""
        chat, step = self.chat, self.max_length - 1
        if not chat.eos_ids or not step:
            raise Unusable("of plain text, which needs an EOS token and a data.max_length of at least 2")
        eos = chat.tokenizer.eos_token_id
        ids = [*chat.encode(document), chat.eos_ids[0] if eos is None else eos]
        windows = [(chat.opening or [ids[at]]) + ids[at + 1 : at + 1 + step] for at in range(0, len(ids) - 1, step)]
        if self.only_prompts:  # the first half of each window becomes a prompt
            halves = [window[: len(window) // 2] for window in windows]
            return [Example(half + ids[-1:], [False] * len(half) + [True]) for half in halves]
        return [Example(window, [False] + [True] * (len(window) - 1)) for window in windows]


def tokenize(
    records: Records,
    chat: Chat,
    max_length: int,
    only_prompts: bool = False,
    max_splits: int | None = MAX_SPLITS,
    vocabulary: int | None = None,
) -> Examples:
    """Returns the usable examples, and logs what was dropped or changed. `vocabulary` is the embedding's size."""
    corpus, options = records.corpus, (max_length, only_prompts, max_splits, vocabulary)
    key = cache_key(records.version, corpus.columns, records.sample, chat.fingerprint(), options)
    with reporting_dead_workers("tokenising"):
        examples, notes = cached(key, partial(_encoded, records, Encoder(chat, corpus.columns, *options)))
    stats = CorpusStats(Counter(notes.pop("counts")), **notes)
    stats.report(records)
    assert examples is not None
    return replace(examples, notices=stats.notices())


def texts(records: Records) -> Iterator[str]:
    """The text on which to train a new tokenizer."""
    for _, record in records:
        try:
            content = RecordReader(record, records.corpus.columns).read()
            messages = [] if isinstance(content, str) else tools_as_text(content, ToolSupport()).messages
            found = [message[key] for message in messages for key in ("role", "content")] or [str(content)]
            yield from [text.encode().decode() for text in found]
        except (Unusable, UnicodeError):  # `tokenize` reports it
            continue


def _encoded(records: Records, encoder: Encoder, notes: Notes) -> Iterator[pa.RecordBatch]:
    total = CorpusStats()
    with tqdm(desc=f"Tokenising {records.corpus}", unit=" examples", delay=2, mininterval=1) as bar:
        for examples, stats in parallel_map(encoder, _batches(iter(records))):
            total.add(stats)
            bar.update(len(examples))
            yield examples
    notes |= vars(total)


def _batches(records: Numbered) -> Iterator[Batch]:
    batch, characters = [], 0
    for location, record in records:
        batch.append((location, record))
        characters += sum(len(value) for value in record.values() if isinstance(value, str))
        if len(batch) == BATCH or characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
