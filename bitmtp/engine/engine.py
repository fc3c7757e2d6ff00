"""The public face of decoding."""

import operator
import secrets
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from importlib import import_module
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from bitmtp.devices import pick_device
from bitmtp.engine.decoder import SPARE_SLOTS, Decoder
from bitmtp.engine.drafter import DraftModel
from bitmtp.engine.modes import Mode, default_rows, named_mode
from bitmtp.engine.output import Generation, Transcript
from bitmtp.engine.prompts import Prompt, checked_ids, encode_prompt
from bitmtp.engine.runtime import Runtime
from bitmtp.engine.sampling import GREEDY, Sampling
from bitmtp.engine.scheduler import Job, serve
from bitmtp.engine.settings import DType
from bitmtp.engine.transformer import Transformer
from bitmtp.engine.turns import Turns
from bitmtp.errors import BitMTPError
from bitmtp.models.chat import Chat
from bitmtp.models.checkpoint import Checkpoint
from bitmtp.models.model import Model
from bitmtp.models.settings import WeightsKind
from bitmtp.models.source import locate
from bitmtp.schema import checked, require_choice

Kernels = Literal["reference", "numba", "triton"]
CACHE_STEP = 1024  # slots; the cache grows with the longest request, not with the model's context
MAX_TREE_BATCH = {"cuda": 64, "cpu": 4}  # by default; in a larger batch, extra rows can cost more than they gain
MOST_ROWS = 4096  # in a pass, over all its sequences: kernels index logits with 32 bits


class Request(NamedTuple):
    prompt: Prompt
    max_new_tokens: int
    stop: str | Sequence[str] | None = None
    seed: int | None = None


class Stream:
    """Iterate for pieces of text as they become certain. `generation` is complete after the last."""

    def __init__(self, generation: Generation, pieces: Iterator[str]) -> None:
        self.generation, self._pieces = generation, pieces

    def __iter__(self) -> Iterator[str]:
        return self._pieces


class Engine:
    def __init__(
        self,
        model: Model,
        load_chat: Callable[[], Chat] | None = None,
        device: str | torch.device | None = None,
        dtype: DType | torch.dtype | None = None,
        kernels: Kernels | None = None,
        runtime: Runtime | None = None,
    ) -> None:
        """Without a tokenizer, the engine takes and gives token ids only, and runs to `max_new_tokens`."""
        self.model, self.device, self._load_chat = model, pick_device(device), load_chat
        on_gpu = self.device.type == "cuda"
        self.dtype = str(dtype or ("bfloat16" if on_gpu else "float32")).removeprefix("torch.")
        kernels = kernels or ("triton" if on_gpu else "numba")
        require_choice("dtype", self.dtype, DType)
        require_choice("kernels", kernels, Kernels)
        self.runtime = runtime or Runtime()
        if kernels != "triton":  # their prefill forms round differently at each width
            self.runtime = self.runtime.model_copy(update={"width_kernels": True})
        if not on_gpu or kernels != "triton":
            self.runtime = self.runtime.model_copy(update={"graphs": False})
        self._turns = Turns(self.device)
        self._decoder: Decoder | None = None
        operations = import_module(f"bitmtp.kernels.{kernels}")
        self.transformer = Transformer(model, operations, self.device, getattr(torch, self.dtype))
        self.drafter = DraftModel(model.drafter, self.transformer) if model.drafter else None

    @classmethod
    def from_pretrained(
        cls,
        path_or_hub_id: str | Path,
        device: str | torch.device | None = None,
        *,
        revision: str | None = None,
        weights: WeightsKind = "auto",
        int8_activations: bool | None = None,
        **options: Any,
    ) -> "Engine":
        """Load a model folder, a training run or a Hub model. `options` are `dtype`, `kernels` and `runtime`."""
        checkpoint = Checkpoint(locate(path_or_hub_id, revision), weights, int8_activations)
        return cls(checkpoint.model, checkpoint.chat, device, **options)

    @cached_property
    def chat(self) -> Chat:
        if self._load_chat is None:
            raise BitMTPError("this engine has no tokenizer, so prompts must be token ids")
        return self._load_chat()

    def generate(
        self,
        prompt: Prompt,
        decode: str | Mode | None = None,
        max_new_tokens: int = 256,
        stop: str | Sequence[str] | None = None,
        temperature: float = 0.0,
        seed: int | None = None,
        top_k: int | None = None,
        top_p: float = 1.0,
    ) -> Generation:
        """Continue a text or token ids, or answer chat messages. Without a `seed`, sampling draws one."""
        return self.generate_many([prompt], decode, max_new_tokens, stop, temperature, seed, top_k, top_p)[0]

    def generate_many(
        self,
        prompts: Sequence[Prompt],
        decode: str | Mode | None = None,
        max_new_tokens: int = 256,
        stop: str | Sequence[str] | None = None,
        temperature: float = 0.0,
        seed: int | Sequence[int] | None = None,
        top_k: int | None = None,
        top_p: float = 1.0,
        batch_size: int = 32,
    ) -> list[Generation]:
        """What `generate` gives for each prompt, decoding `batch_size` at a time. `seed` may be one for each."""
        seeds = seed if isinstance(seed, Sequence) else [seed] * len(prompts)
        if isinstance(prompts, str) or len(seeds) != len(prompts):
            raise BitMTPError("prompts must be a list, and seeds one number or as many as the prompts")
        requests = [Request(prompt, max_new_tokens, stop, seed) for prompt, seed in zip(prompts, seeds, strict=True)]
        sampling = checked(Sampling, temperature=temperature, top_k=top_k, top_p=top_p)
        finishing = self.as_completed(requests, decode, sampling, batch_size)
        with self._turns.lock:  # so that threads take turns
            return [generation for _, generation in sorted(finishing, key=operator.itemgetter(0))]

    def as_completed(
        self, requests: Sequence[Request], decode: str | Mode | None, sampling: Sampling = GREEDY, batch_size: int = 1
    ) -> Iterator[tuple[int, Generation]]:
        """Each request's index and generation, as it finishes. All are checked before the first starts."""
        jobs = [self._job(index, request, sampling) for index, request in enumerate(requests)]
        advancing = self._serve(jobs, decode, sampling, batch_size)
        return ((job.index, done) for job, _ in advancing if (done := job.transcript.generation).finish_reason)

    def stream(
        self,
        prompt: Prompt,
        decode: str | Mode | None = None,
        max_new_tokens: int = 256,
        stop: str | Sequence[str] | None = None,
        temperature: float = 0.0,
        seed: int | None = None,
        top_k: int | None = None,
        top_p: float = 1.0,
    ) -> Stream:
        """As `generate`, piece by piece. A later request ends this one."""
        sampling = checked(Sampling, temperature=temperature, top_k=top_k, top_p=top_p)
        job = self._job(0, Request(prompt, max_new_tokens, stop, seed), sampling)
        pieces = (piece for _, piece in self._serve([job], decode, sampling, 1) if piece)
        return Stream(job.transcript.generation, pieces)

    def logits(self, token_ids: Sequence[int]) -> Tensor:
        """Causal fp32 logits [len, vocabulary], on the engine's device."""
        ids = checked_ids(token_ids, self.model.architecture)
        with self._turns.begin():
            return torch.cat(list(self.decoder(len(ids)).logits(ids)))

    def likelihoods(self, token_ids: Sequence[int], targets: Sequence[Sequence[int]]) -> list[tuple[float, bool]]:
        """For each list of targets, set against the last positions: its log-probability, and whether it is greedy."""
        ids, *targets = (checked_ids(tokens, self.model.architecture) for tokens in (token_ids, *targets))
        if len(set(map(len, targets))) != 1 or len(targets[0]) > len(ids):
            raise BitMTPError("the lists of targets must have one length, no greater than that of the token ids")
        wanted = torch.tensor(targets, device=self.device).T
        total, greedy = torch.zeros(len(targets), device=self.device), torch.ones_like(wanted[0], dtype=torch.bool)
        with self._turns.begin():
            for logits in self.decoder(len(ids)).logits(ids, len(ids) - len(wanted)):
                tokens, wanted = wanted[: len(logits)], wanted[len(logits) :]
                total += logits.log_softmax(-1).gather(1, tokens).sum(0)
                greedy &= (logits.argmax(-1, keepdim=True) == tokens).all(0)
        return list(zip(total.tolist(), greedy.tolist(), strict=True))

    def mode(self, decode: str | Mode | None, batch_size: int = 1) -> Mode:
        """The named mode, or the fastest lossless one that this model supports, with its row budget filled in."""
        if decode is None:
            decode = self._default_mode(batch_size)
        mode = decode if isinstance(decode, Mode) else named_mode(decode)
        has_drafts = {"masks": self.model.drafting, "drafter": self.drafter, "copies": True}[mode.source]
        if mode.drafts and not has_drafts:
            lack = "has no drafter" if mode.source == "drafter" else "was not trained to make them"
            way = (
                "decode=tree"
                if self.drafter
                else "decode=lookup, or train a drafter for decode=tree with objective=drafter"
            )
            raise BitMTPError(f"decode={mode.name} needs drafts, and this model {lack}: use {way}")
        if mode.source != "masks" and not self.can_verify_trees:
            raise BitMTPError(f"decode={mode.name} needs runtime.device_step and runtime.width_kernels")
        if mode.looks_ahead and mode.rows is None:
            batch = batch_size if mode.lossless else 1  # a lossy mode's tokens depend on its rows
            rows = default_rows(self.device.type == "cuda", self.model.architecture.parameters, batch, mode.source)
            return mode.model_copy(update={"rows": rows})
        return mode

    def encode(self, prompt: Prompt) -> list[int]:
        """A prompt's token ids, checked against the vocabulary and the context."""
        return encode_prompt(prompt, self.model.architecture, self.chat if self._load_chat else None)

    def decoder(self, length: int, places: int = 1) -> Decoder:
        """The decoder, rebuilt if this many sequences of this length would not fit its cache."""
        slots = length + SPARE_SLOTS
        if self._decoder is None or self._decoder.capacity < slots or self._decoder.places < places:
            self._decoder = None  # free the old cache first
            capacity = -(-slots // CACHE_STEP) * CACHE_STEP
            self._decoder = Decoder(self.transformer, self.model.drafting, places, capacity, self.runtime, self.drafter)
        return self._decoder

    @property
    def can_verify_trees(self) -> bool:
        return self.runtime.device_step and self.runtime.width_kernels

    def _default_mode(self, batch_size: int) -> str:
        trees_pay = self.can_verify_trees and batch_size <= MAX_TREE_BATCH[self.device.type]
        if self.drafter and trees_pay:
            return "tree"
        return "fused" if self.model.drafting else "lookup" if trees_pay else "ar"

    def _job(self, index: int, request: Request, sampling: Sampling) -> Job:
        prompt, max_new_tokens, stop, seed = request
        ids = self.encode(prompt)
        stops = [stop] if isinstance(stop, str) else list(stop or ())
        if not all(isinstance(text, str) and text for text in stops):
            raise BitMTPError("each stop string must be text of at least one character")
        max_new_tokens = _whole_number("max_new_tokens", max_new_tokens)
        if sampling.temperature:
            seed = secrets.randbits(32) if seed is None else _whole_number("seed", seed)
        limit = min(len(ids) + max_new_tokens, self.model.architecture.context)
        chat = self.chat if self._load_chat or stops else None
        return Job(
            index, ids, limit, Transcript(chat, stops, limit - len(ids), seed if sampling.temperature else None, ids)
        )

    def _serve(
        self, jobs: list[Job], decode: str | Mode | None, sampling: Sampling, batch_size: int
    ) -> Iterator[tuple[Job, str]]:
        """Checks at once; decodes as the result is read."""
        real = [job for job in jobs if job.limit > len(job.prompt)]
        size = min(_whole_number("batch_size", batch_size, least=1), max(len(real), 1))
        mode = self.mode(decode, size)
        if sampling.temperature and not mode.lossless:
            raise BitMTPError(f"decode={mode.name} is greedy only: to sample, use a lossless mode")
        if (rows := size * mode.width(self.model.block_size)) > MOST_ROWS:
            raise BitMTPError(f"batch_size {size} makes passes of {rows} rows, and the limit is {MOST_ROWS}")

        def advance() -> Iterator[tuple[Job, str]]:
            yield from ((job, job.transcript.finish("length")) for job in jobs if job.limit == len(job.prompt))
            if not real:
                return
            with self._turns.begin() as request:
                passes = serve(self.decoder(max(job.limit for job in real), size), real, mode, sampling, size, rows)
            unfinished = len(real)
            while unfinished:  # a turn for each pass, so that an abandoned stream holds nothing
                with self._turns.resume(request):
                    advanced = next(passes)
                unfinished -= sum(job.transcript.generation.finish_reason is not None for job, _ in advanced)
                yield from advanced

        return advance()


def _whole_number(name: str, value: Any, least: int = 0) -> int:
    if not isinstance(value, Integral) or value < least:
        raise BitMTPError(f"{name} must be a whole number from {least} on, not {value!r}")
    return int(value)
