"""From records to token ids, with the replies marked."""

import logging
from collections import Counter
from typing import Any

from datasets import Dataset, Features, List, Value

from bitmtp.data.records import conversation
from bitmtp.errors import BitMTPError
from bitmtp.models.chat import Chat

log = logging.getLogger(__name__)
FEATURES = Features(ids=List(Value("int32")), in_reply=List(Value("bool")), fault=Value("string"))


def tokenize(records: Dataset, chat: Chat, max_length: int) -> Dataset:
    """Usable examples, with the columns `ids` and `in_reply`. The others are counted and reported."""
    examples = records.map(
        _example,
        fn_kwargs={"chat": chat, "max_length": max_length},
        remove_columns=records.column_names,
        features=FEATURES,
        load_from_cache_file=False,
        desc="Tokenising",
    )
    faults = examples["fault"][:]
    report = "; ".join(
        f"{count} {fault} (first: record {faults.index(fault) + 1})"
        for fault, count in Counter(faults).items()
        if fault
    )
    usable = [index for index, fault in enumerate(faults) if not fault]
    if not usable:
        raise BitMTPError(f"the data has no usable record: {report}")
    if report:
        log.warning(f"Dropped {len(faults) - len(usable)} of {len(faults)} records: {report}")
    return examples.select(usable).with_format("numpy", columns=["ids", "in_reply"])


def _example(record: dict[str, Any], chat: Chat, max_length: int) -> dict[str, Any]:
    def unusable(fault: str) -> dict[str, Any]:
        return {"ids": [], "in_reply": [], "fault": fault}

    messages = conversation(record)
    if not messages:
        return unusable("with a message that lacks text or a known role")
    if not any(message["role"] == "assistant" and message["content"].strip() for message in messages):
        return unusable("without a reply")
    try:
        ids, in_reply = chat.encode_conversation(messages)
    except BitMTPError as error:
        return unusable(f"where {error}")
    if not any(in_reply[1:]):
        return unusable("without a reply")
    length = len(ids) - in_reply[::-1].index(True)  # what follows the last reply teaches nothing
    if ids[length - 1] not in chat.eos_ids:
        return unusable("where the chat template does not end the reply with an EOS token")
    if length > max_length:  # a cut reply would teach the model not to end its turn
        return unusable(f"longer than {max_length} tokens")
    return {"ids": ids[:length], "in_reply": in_reply[:length], "fault": ""}
