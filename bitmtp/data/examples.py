"""From records to token ids with the replies marked, on every core, in bounded memory."""

import json
import logging
import os
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice

import pyarrow as pa
import xxhash
from tqdm import tqdm

from bitmtp.data.cache import SCHEMA, Examples, Notes, cache_key, cached
from bitmtp.data.conversations import Unusable, conversation, with_some_reply
from bitmtp.data.formats import Record
from bitmtp.data.records import Records
from bitmtp.data.settings import Columns
from bitmtp.data.workers import parallel_map
from bitmtp.errors import BitMTPError
from bitmtp.models.chat import Chat

log = logging.getLogger(__name__)
BATCH = 1000  # records
MOST_WORKERS = 32  # one process reads for them all
MANY_TURNS = 16
Batch = list[tuple[int, Record]]
Encoded = tuple[pa.RecordBatch, list[tuple[int, str]]]  # the usable examples, and the others' numbers and faults


def tokenize(records: Records, chat: Chat, max_length: int, only_prompts: bool = False) -> Examples:
    """The usable examples. The others are counted and reported."""
    corpus = records.corpus
    key = cache_key(records.version, corpus.columns, records.sample, chat.fingerprint(), max_length, only_prompts)
    examples, faults = cached(key, partial(_batches, records, Encoder(chat, corpus.columns, max_length, only_prompts)))
    report = "; ".join(f"{count:,} {fault} (first: {records.unit} {first})" for fault, (count, first) in faults.items())
    if examples is None:
        found = f": {report}. The first has the columns {list(next(iter(records))[1])}" if faults else ""
        raise BitMTPError(f"{corpus} has no usable records{found}")
    if dropped := sum(count for count, _ in faults.values()):
        log.warning(f"Dropped {dropped:,} of {dropped + len(examples):,} records of {corpus}: {report}")
    return examples


def texts(records: Records) -> Iterator[str]:
    """What a new tokenizer should learn from."""
    for _, record in records:
        try:
            messages = conversation(record, records.corpus.columns).with_tools_as_text().messages
            yield from [message[key].encode().decode() for message in messages for key in ("role", "content")]
        except (Unusable, UnicodeError):  # `tokenize` reports it
            continue


class Encoder:
    def __init__(self, chat: Chat, columns: Columns, max_length: int, only_prompts: bool) -> None:
        self.chat, self.columns, self.max_length, self.only_prompts = chat, columns, max_length, only_prompts
        self.knows_tools = "tool_calls" in str(chat.tokenizer.chat_template)

    def __call__(self, batch: Batch) -> Encoded:
        examples, faults = [], []
        for number, record in batch:
            try:
                examples.append(self._example(record))
            except Unusable as fault:
                faults.append((number, str(fault)))
        return pa.RecordBatch.from_pylist(examples, SCHEMA), faults

    def _example(self, record: Record) -> Record:
        found = conversation(with_some_reply(record, self.columns) if self.only_prompts else record, self.columns)
        messages, tools = found if self.knows_tools else found.with_tools_as_text()
        too_long = Unusable(f"longer than {self.max_length} tokens")  # cut short, it would teach not to end a turn
        try:
            # Marking the replies renders the conversation once for each of them.
            if len(messages) > MANY_TURNS and self._least_length(messages) > self.max_length:
                raise too_long
            ids, in_reply = self.chat.encode_conversation(messages, tools=tools)
        except BitMTPError as error:
            raise Unusable(f"where {error}") from None
        except TypeError:  # how the tokenizer refuses half of a surrogate pair
            raise Unusable("with broken Unicode") from None
        if not any(in_reply[1:]):
            raise Unusable("without a reply")
        length = len(ids) - in_reply[::-1].index(True)  # what follows the last reply teaches nothing
        if ids[length - 1] not in self.chat.eos_ids:
            raise Unusable("where the chat template does not end the reply with an EOS token")
        if length > self.max_length:
            raise too_long
        text_hash = xxhash.xxh64_intdigest(json.dumps(found, sort_keys=True, default=str).encode()) >> 1
        return {"ids": ids[:length], "in_reply": in_reply[:length], "hash": text_hash}

    def _least_length(self, messages: list[Record]) -> int:
        last_reply = max(index for index, message in enumerate(messages) if message["role"] == "assistant")
        return sum(1 + len(self.chat.backend.encode(message["content"])) for message in messages[:last_reply])


def _batches(records: Records, encoder: Encoder, faults: Notes) -> Iterator[pa.RecordBatch]:
    with tqdm(desc=f"Tokenising {records.corpus}", unit=" records", delay=2, mininterval=1) as bar:
        for examples, unusable in _encoded(iter(records), encoder):
            for number, fault in unusable:
                faults.setdefault(fault, [0, number])[0] += 1
            bar.update(len(examples) + len(unusable))
            yield examples


def _encoded(records: Iterator[tuple[int, Record]], encoder: Encoder) -> Iterator[Encoded]:
    batches = iter(lambda: list(islice(records, BATCH)), [])
    workers = min(len(os.sched_getaffinity(0)), MOST_WORKERS)
    first = list(islice(batches, workers))
    if len(first) < 2:
        return map(encoder, chain(first, batches))
    return parallel_map(encoder, chain(first, batches), len(first), "tokenising")
