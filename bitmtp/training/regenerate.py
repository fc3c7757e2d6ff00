"""The data's prompts, with the starting model's own replies."""

import logging
from collections.abc import Iterator
from functools import cache, partial

import numpy as np
import pyarrow as pa
import torch
from lightning.fabric import Fabric
from tqdm import tqdm

from bitmtp.data.cache import SCHEMA, Examples, Notes, cache_key, cached
from bitmtp.engine.decoder import SPARE_SLOTS
from bitmtp.engine.engine import CACHE_STEP, Engine, Request
from bitmtp.engine.sampling import Sampling
from bitmtp.models.checkpoint import Checkpoint
from bitmtp.training.settings import TrainSettings

log = logging.getLogger(__name__)
PART = 8192  # examples: what a rank takes at a time, and the most that a killed run loses
MOST_AT_ONCE = {"cuda": 256, "cpu": 32}


def regenerate(examples: Examples, checkpoint: Checkpoint, settings: TrainSettings, fabric: Fabric) -> Examples:
    """Each example's last reply, written anew. Where the model does not finish one, the data's own stays."""
    objective, model = settings.objective, checkpoint.model
    files = sorted(
        (file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in checkpoint.source.folder.iterdir()
    )
    choices = objective.regenerate, objective.temperature, settings.seed, settings.data.max_length
    key = cache_key(examples.key, files, model.quantization, choices, fabric.device.type)
    load_engine = cache(lambda: Engine(model, checkpoint.chat, fabric.device))

    def rewrite(first: int, notes: Notes) -> Iterator[pa.RecordBatch]:
        part, engine = examples.table[first : first + PART], load_engine()
        rows = [dict(zip(part, values, strict=True)) for values in zip(*part.values(), strict=True)]
        requests = [_request(row, settings, first + index) for index, row in enumerate(rows)]
        sampling = Sampling(temperature=objective.temperature)
        replies = engine.as_completed(requests, "ar", sampling, _batch_size(engine, requests))
        notes["unfinished"] = len(rows)
        label = f"Regenerating replies from {first + 1:,} of {len(examples.table):,}"
        for index, reply in tqdm(replies, label, len(rows), leave=False, mininterval=1, disable=fabric.global_rank > 0):
            if reply.finish_reason == "stop" and reply.token_ids:
                row, opening = rows[index], len(requests[index].prompt)
                row["ids"] = np.concatenate([row["ids"][:opening], reply.token_ids, row["ids"][-1:]])
                row["in_reply"] = np.append(row["in_reply"][:opening], np.ones(len(reply.token_ids) + 1, dtype=bool))
                notes["unfinished"] -= 1
        yield pa.RecordBatch.from_pylist(rows, SCHEMA)

    def part(first: int) -> tuple[Examples | None, Notes]:
        return cached(cache_key(key, first), partial(rewrite, first))

    firsts = range(0, len(examples.table), PART)
    for first in firsts[fabric.global_rank :: fabric.world_size]:
        part(first)
    parts = [part(first) for first in firsts]
    unfinished = sum(notes["unfinished"] for _, notes in parts)
    log.info(
        f"The starting model wrote {len(examples.table) - unfinished:,} replies. "
        f"It did not finish {unfinished:,}, which stay as the data has them"
    )
    return Examples.join([found for found, _ in parts if found])


def _request(example: dict[str, np.ndarray], settings: TrainSettings, index: int) -> Request:
    opening = np.flatnonzero(~example["in_reply"]).max(initial=0) + 1
    room = min(settings.objective.regenerate, settings.data.max_length - opening)
    return Request(example["ids"][:opening].tolist(), int(room), seed=settings.seed << 32 | index)


def _batch_size(engine: Engine, requests: list[Request]) -> int:
    """As many as leave half of the card free. The replies do not depend on it."""
    most, architecture = MOST_AT_ONCE[engine.device.type], engine.model.architecture
    if engine.device.type == "cpu":
        return most
    slots = max(len(request.prompt) + request.max_new_tokens for request in requests) + SPARE_SLOTS + CACHE_STEP
    config = architecture.config
    sequence = slots * config.num_hidden_layers * config.num_key_value_heads * architecture.head_size * 4
    fitting = torch.cuda.get_device_properties(engine.device).total_memory // 2 // sequence
    return min(most, 1 << max(fitting.bit_length() - 1, 0))  # few sizes, so that parts share captured graphs
