"""The public face of decoding: it checks requests, and drives the scheduler until they are done."""

import operator
import secrets
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from bitmtp.devices import pick_device, require_triton
from bitmtp.engine.drafter import DraftModel
from bitmtp.engine.likelihoods import Likelihood, score, take_outputs
from bitmtp.engine.logprobs import MAX_LOGPROBS
from bitmtp.engine.modes import MAX_TREE_ROWS, DraftSource, Mode, named_mode
from bitmtp.engine.output import Generation, Transcript
from bitmtp.engine.prompts import Prompt, checked_ids, encode_prompt
from bitmtp.engine.request import BatchKey, Decoding, Request, RequestState, Scoring, context_row
from bitmtp.engine.runner import Runner
from bitmtp.engine.runtime import Runtime
from bitmtp.engine.sampling import Sampling
from bitmtp.engine.scheduler import Scheduler
from bitmtp.engine.settings import DType
from bitmtp.engine.transformer import Transformer
from bitmtp.errors import BitMTPError
from bitmtp.models.chat import Chat
from bitmtp.models.checkpoint import Checkpoint
from bitmtp.models.messages import Tool
from bitmtp.models.model import Model
from bitmtp.models.settings import WeightsKind
from bitmtp.models.source import locate
from bitmtp.schema import checked, require_choice

Kernels = Literal["reference", "numba", "triton"]
T = TypeVar("T")
AnyRequest = TypeVar("AnyRequest", bound=RequestState)
DEFAULT_BATCH_SIZE = {"cuda": 256, "cpu": 32}
MAX_PASS_ROWS = 4096  # over all its sequences: kernels index logits with 32 bits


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
        chat: Chat | None = None,
        device: str | torch.device | None = None,
        dtype: DType | torch.dtype | None = None,
        kernels: Kernels | None = None,
        runtime: Runtime | None = None,
        cache_gb: float | None = None,
    ) -> None:
        """Without `chat`, its tokenizer, the engine takes and gives token ids only, and runs to `max_new_tokens`."""
        self.model, self.device, self._chat = model, pick_device(device), chat
        on_gpu = self.device.type == "cuda"
        self.dtype = str(dtype or ("bfloat16" if on_gpu else "float32")).removeprefix("torch.")
        kernels = kernels or ("triton" if on_gpu else "numba")
        require_choice("dtype", self.dtype, DType)
        require_choice("kernels", kernels, Kernels)
        if cache_gb is not None and not (isinstance(cache_gb, Real) and 0 < cache_gb < torch.inf):
            raise BitMTPError(f"cache_gb must be a positive number, not {cache_gb!r}")
        self.runtime = runtime or Runtime()
        if kernels == "triton":
            require_triton(self.device)
        else:  # on a CPU, decoding with prefill's operations would round differently at each width
            self.runtime = self.runtime.model_copy(update={"width_kernels": True})
        if not on_gpu or kernels != "triton":
            self.runtime = self.runtime.model_copy(update={"graphs": False})
        operations = import_module(f"bitmtp.kernels.{kernels}")
        self.transformer = Transformer(model, operations, self.device, getattr(torch, self.dtype))
        self.drafter = DraftModel(model.drafter, self.transformer) if model.drafter else None
        self.runner = Runner(self.transformer, self.drafter, model.drafting, self.runtime)
        self.scheduler = Scheduler(self.runner, cache_gb and cache_gb * 1e9)

    @classmethod
    def from_pretrained(
        cls,
        path_or_hub_id: str | Path,
        device: str | torch.device | None = None,
        *,
        revision: str | None = None,
        weights: WeightsKind = "auto",
        int8_activations: bool | None = None,
        thinking: bool | None = None,
        **options: Any,
    ) -> "Engine":
        """Load a model folder, a training run or a Hub model. `options` are the constructor's, from `dtype` on."""
        checkpoint = Checkpoint(locate(path_or_hub_id, revision), weights, int8_activations, thinking)
        return cls(checkpoint.model, checkpoint.chat(), device, **options)

    @property
    def chat(self) -> Chat:
        if self._chat is None:
            raise BitMTPError("this engine has no tokenizer, so it takes and gives token ids only")
        return self._chat

    @property
    def can_verify_trees(self) -> bool:
        return self.runtime.device_step and self.runtime.width_kernels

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
        tools: Sequence[Tool] | None = None,
        thinking: bool | None = None,
        logprobs: int | None = None,
    ) -> Generation:
        """Continue a text or token ids, or answer chat messages. Without a `seed`, sampling draws one."""
        settings = decode, max_new_tokens, stop, temperature, seed, top_k, top_p
        return self.generate_many([prompt], *settings, tools=tools, thinking=thinking, logprobs=logprobs)[0]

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
        batch_size: int | None = None,
        tools: Sequence[Tool] | None = None,
        thinking: bool | None = None,
        progress: bool = False,
        logprobs: int | None = None,
    ) -> list[Generation]:
        """What `generate` gives for each prompt, decoding up to `batch_size` at a time. `seed` may be one for each."""
        seeds = seed if isinstance(seed, Sequence) else [seed] * len(prompts)
        if isinstance(prompts, str) or len(seeds) != len(prompts):
            raise BitMTPError("prompts must be a list, and seeds one number or as many as the prompts")
        sampling = checked(Sampling, temperature=temperature, top_k=top_k, top_p=top_p)
        requests = [
            Request(prompt, max_new_tokens, stop, seed, sampling, tools, thinking, logprobs=logprobs)
            for prompt, seed in zip(prompts, seeds, strict=True)
        ]
        finishing = _shown(self.as_completed(requests, decode, batch_size), "Generating", len(requests), progress)
        return [generation for _, generation in sorted(finishing, key=operator.itemgetter(0))]

    def as_completed(
        self, requests: Sequence[Request], decode: str | Mode | None = None, batch_size: int | None = None
    ) -> Iterator[tuple[int, Generation]]:
        """Each request's index and generation, as it finishes. All are checked before the first starts."""
        mode, size = self._batch(decode, batch_size, len(requests))
        indices = {self._decoding(request, mode, size): index for index, request in enumerate(requests)}
        return ((indices[request], request.generation) for request in self._run(list(indices)))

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
        tools: Sequence[Tool] | None = None,
        thinking: bool | None = None,
        logprobs: int | None = None,
    ) -> Stream:
        """As `generate`, piece by piece. It starts when it is first read, and shares passes with other requests."""
        sampling = checked(Sampling, temperature=temperature, top_k=top_k, top_p=top_p)
        asked = Request(prompt, max_new_tokens, stop, seed, sampling, tools, thinking, logprobs=logprobs)
        request = self.prepare(asked, decode)
        pieces: deque[str] = deque()
        request.on_text = pieces.append

        def read() -> Iterator[str]:
            with self._scheduled([request]):
                while not request.finished or pieces:
                    if pieces:
                        yield pieces.popleft()
                    else:
                        self.scheduler.step()
            _raise_if_failed(request)

        return Stream(request.generation, read())

    def prepare(self, request: Request, decode: str | Mode | None = None, batch_size: int | None = None) -> Decoding:
        """Check a request, for `scheduler.add`."""
        return self._decoding(request, *self._batch(decode, batch_size, 1))

    def logits(self, token_ids: Sequence[int]) -> Tensor:
        """Causal fp32 logits [len, vocabulary], on the engine's device."""
        ids = checked_ids(token_ids, self.model.architecture)
        with self.runner.on_device():
            rows = take_outputs(list(self._run([self._scoring(ids, len(ids))])))
            return torch.cat(list(self.transformer.logits_in_blocks(rows)))

    def likelihoods(
        self, pairs: Sequence[tuple[Sequence[int], Sequence[int]]], progress: bool = False
    ) -> list[Likelihood]:
        """For each context and continuation, as token ids: the latter's log-probability, and whether it is greedy."""
        architecture = self.model.architecture
        # Continuations that differ only in their last token, as one-letter answers do, share their rows.
        requests: dict[tuple[tuple[int, ...], int], Scoring] = {}
        for index, (context, continuation) in enumerate(pairs):
            if not len(context):
                raise BitMTPError("a continuation needs a context of at least one token")
            if len(continuation):
                inputs = checked_ids([*context, *continuation[:-1]], architecture)
                if (key := (tuple(inputs), len(continuation))) not in requests:
                    requests[key] = self._scoring(inputs, len(continuation))
                requests[key].continuations[index] = checked_ids(continuation, architecture)
        with self.runner.on_device():
            finishing = _shown(self._run(list(requests.values())), "Scoring", len(requests), progress)
            found = score(self.transformer, finishing)
        return [found.get(index, (0.0, True)) for index in range(len(pairs))]

    def mode(self, decode: str | Mode | None, batch_size: int = 1) -> Mode:
        """The named mode, or the fastest lossless one that this model supports.

        Its rows are filled in, unless they can follow a batch as it grows and shrinks.
        """
        mode = (
            decode
            if isinstance(decode, Mode)
            else named_mode(self._default_mode(batch_size) if decode is None else decode)
        )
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
        if mode.adapts and (batch_size == 1 or not mode.lossless):
            return mode.model_copy(update={"rows": self.runner.costs.default_rows(1, mode.source)})
        return mode

    def batch_size(self, decode: str | Mode | None, wanted: int | None = None, requests: int = 1) -> int:
        """The most requests that will share a pass. Refuses a `wanted` size that these `requests` could not have."""
        size = DEFAULT_BATCH_SIZE[self.device.type] if wanted is None else _whole_number("batch_size", wanted, least=1)
        mode = self.mode(decode, size)
        width = 1 if mode.adapts else mode.width(self.model.block_size)
        if wanted and (rows := min(size, requests) * width) > MAX_PASS_ROWS:
            raise BitMTPError(f"batch_size {size} makes passes of {rows} rows, and the limit is {MAX_PASS_ROWS}")
        return min(size, MAX_PASS_ROWS // width)

    def encode(self, prompt: Prompt, tools: Sequence[Tool] | None = None, thinking: bool | None = None) -> list[int]:
        """A prompt's token ids, checked against the vocabulary and the context."""
        return encode_prompt(prompt, self.model.architecture, self._chat, tools, thinking)

    def _default_mode(self, batch_size: int) -> str:
        """A GPU keeps a tree's state up to date for little, so its mode suits any batch. A CPU does not."""
        source: DraftSource = "drafter" if self.drafter else "copies"
        pays = self.runner.on_gpu or self.runner.costs.default_rows(batch_size, source) > 1
        trees = self.can_verify_trees and pays
        return "tree" if self.drafter and trees else "fused" if self.model.drafting else "lookup" if trees else "ar"

    def _batch(self, decode: str | Mode | None, batch_size: int | None, requests: int) -> tuple[Mode, int]:
        size = self.batch_size(decode, batch_size, requests)
        return self.mode(self._default_mode(min(size, requests)) if decode is None else decode, size), size

    def _decoding(self, request: Request, mode: Mode, size: int) -> Decoding:
        prompt, max_new_tokens, stop, seed, sampling, tools, thinking, stop_in_reasoning, logprobs, prompt_logprobs = (
            request
        )
        ids, samples = self.encode(prompt, tools, thinking), sampling.temperature > 0
        stops = [stop] if isinstance(stop, str) else list(stop or ())
        if not all(isinstance(text, str) and text for text in stops):
            raise BitMTPError("each stop string must be text of at least one character")
        if samples and not mode.lossless:
            raise BitMTPError(f"decode={mode.name} is greedy only: to sample, use a lossless mode")
        if logprobs is not None and not mode.lossless:
            raise BitMTPError(f"decode={mode.name} commits tokens unverified: for logprobs, use a lossless mode")
        seed = None if not samples else secrets.randbits(32) if seed is None else _whole_number("seed", seed)
        limit = min(len(ids) + _whole_number("max_new_tokens", max_new_tokens), self.model.architecture.context)
        state = Decoding(
            prompt=ids,
            first_output=context_row(ids) if prompt_logprobs is None else 0,
            slots=limit + (MAX_TREE_ROWS if mode.adapts else mode.width(self.model.block_size)),
            with_drafter=mode.source == "drafter",
            batch_key=BatchKey(mode, size, shortlisted=self.transformer.shortlist is not None and not samples),
            limit=limit,
            sampling=sampling,
            transcript=Transcript(
                self.chat if stops else self._chat, stops, limit - len(ids), seed, ids, stop_in_reasoning
            ),
            logprobs=_alternatives("logprobs", logprobs),
            prompt_logprobs=_alternatives("prompt_logprobs", prompt_logprobs),
        )
        state.generation.logprobs = None if logprobs is None else []
        if not state.decodes:
            state.transcript.finish("length")
            state.finished = prompt_logprobs is None
        self.scheduler.check(state)
        return state

    def _scoring(self, ids: list[int], outputs: int) -> Scoring:
        state = Scoring(prompt=ids, first_output=len(ids) - outputs, slots=len(ids))
        self.scheduler.check(state)
        return state

    def _run(self, requests: list[AnyRequest]) -> Iterator[AnyRequest]:
        """The requests, as they finish."""
        finished: deque[Any] = deque(request for request in requests if request.finished)
        for request in requests:
            request.on_finish = finished.append
        with self._scheduled(requests):
            for _ in requests:
                while not finished:
                    self.scheduler.step()
                _raise_if_failed(finished[0])
                yield finished.popleft()

    @contextmanager
    def _scheduled(self, requests: Sequence[RequestState]) -> Iterator[None]:
        """Aborts those that the caller no longer waits for."""
        try:
            for request in requests:
                self.scheduler.add(request)
            yield
        finally:
            for request in requests:
                self.scheduler.abort(request)


def _shown(items: Iterable[T], label: str, count: int, progress: bool) -> Iterable[T]:
    return tqdm(items, label, count, leave=False) if progress else items


def _raise_if_failed(request: RequestState) -> None:
    if request.error:
        raise BitMTPError(request.error)


def _alternatives(name: str, count: Any) -> int | None:
    if count is not None and not (isinstance(count, Integral) and 0 <= int(count) <= MAX_LOGPROBS):
        raise BitMTPError(f"{name} must be a whole number from 0 to {MAX_LOGPROBS}, not {count!r}")
    return None if count is None else int(count)


def _whole_number(name: str, value: Any, least: int = 0) -> int:
    if not isinstance(value, Integral) or value < least:
        raise BitMTPError(f"{name} must be a whole number from {least} on, not {value!r}")
    return int(value)
