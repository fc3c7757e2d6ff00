"""The data's prompts, with the starting model's own replies."""

import logging
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from lightning.fabric import Fabric
from tqdm import tqdm

from bitmtp.data.cache import SCHEMA, Examples, Notes, cache_key, cached
from bitmtp.engine.decoder import SPARE_SLOTS
from bitmtp.engine.engine import CACHE_STEP, Engine, Request
from bitmtp.models.checkpoint import Checkpoint
from bitmtp.training.settings import TrainSettings

log = logging.getLogger(__name__)
PART = 8192  # examples: what a rank takes at a time, and the most that a killed run loses
MOST_AT_ONCE = {"cuda": 256, "cpu": 32}


def regenerate(examples: Examples, checkpoint: Checkpoint, settings: TrainSettings, fabric: Fabric) -> Examples:
    """Each example's last reply, written anew. Where the model does not finish one, the data's own stays."""
    limits, count = (settings.objective.regenerate, settings.data.max_length), len(examples.table)
    files = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in checkpoint.source.folder.iterdir()]
    model = sorted(files), checkpoint.model.quantization, fabric.device.type
    key = cache_key(examples.key, model, limits, PART, Path(__file__).read_bytes())
    load_engine = cache(lambda: Engine(checkpoint.model, checkpoint.chat, fabric.device))

    def make_part(first: int, notes: Notes) -> Iterator[pa.RecordBatch]:
        rows = examples.table.select(range(first, min(first + PART, count))).to_list()
        requests, engine = [_request(row, *limits) for row in rows], load_engine()
        replies = engine.as_completed(requests, "ar", batch_size=_batch_size(engine, requests))
        label, notes["written"] = f"Regenerating replies from {first + 1:,} of {count:,}", 0
        for index, reply in tqdm(replies, label, len(rows), leave=False, mininterval=1, disable=fabric.global_rank > 0):
            if reply.finish_reason == "stop" and reply.token_ids:
                row, opening = rows[index], len(requests[index].prompt)
                row["ids"][opening:-1] = reply.token_ids
                row["in_reply"][opening:-1] = [True] * len(reply.token_ids)
                notes["written"] += 1
        yield pa.RecordBatch.from_pylist(rows, SCHEMA)

    def part(first: int) -> tuple[Examples | None, Notes]:
        return cached(cache_key(key, first), partial(make_part, first))

    firsts = range(0, count, PART)
    for first in firsts[fabric.global_rank :: fabric.world_size]:  # then each rank finds the others' parts made
        part(first)
    parts = [part(first) for first in firsts]
    written = sum(notes["written"] for _, notes in parts)
    log.info(
        f"The starting model wrote {written:,} replies. It did not finish {count - written:,}, which stay the data's"
    )
    return Examples.join([found for found, _ in parts if found])


def _request(example: dict[str, list[int]], most_new_tokens: int, max_length: int) -> Request:
    opening = int(np.flatnonzero(np.logical_not(example["in_reply"])).max(initial=0)) + 1
    return Request(example["ids"][:opening], min(most_new_tokens, max_length - opening))


def _batch_size(engine: Engine, requests: list[Request]) -> int:
    """As many as leave half of the card free. The replies do not depend on it."""
    most = MOST_AT_ONCE[engine.device.type]
    if engine.device.type == "cpu":
        return most
    slots = max(len(request.prompt) + request.max_new_tokens for request in requests) + SPARE_SLOTS + CACHE_STEP
    sequence = slots * engine.transformer.new_cache(1, 1).layers.nbytes
    fitting = torch.cuda.get_device_properties(engine.device).total_memory // 2 // sequence
    return min(most, 1 << max(fitting.bit_length() - 1, 0))  # few sizes, so that parts share captured graphs
