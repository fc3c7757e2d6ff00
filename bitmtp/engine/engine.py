"""The public face of decoding."""

import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from pathlib import Path
from time import perf_counter
from typing import Any, Literal

import torch
from torch import Tensor

from bitmtp.devices import pick_device
from bitmtp.engine.decoder import PREFILL_ROWS, Decoder
from bitmtp.engine.modes import MODES, Mode
from bitmtp.engine.output import Generation, Transcript
from bitmtp.engine.step import pass_width
from bitmtp.engine.transformer import Transformer
from bitmtp.errors import BitMTPError
from bitmtp.models.chat import Chat, Message
from bitmtp.models.checkpoint import Checkpoint
from bitmtp.models.model import Model
from bitmtp.models.source import WeightsKind, locate

Prompt = str | Sequence[Message] | Sequence[int]
DType = Literal["bfloat16", "float32"]
CACHE_STEP = 1024  # slots; the cache grows with the longest request, not with the model's context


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
        kernels: Literal["reference", "triton"] | None = None,
    ) -> None:
        """Without a tokenizer, the engine takes and gives token ids only, and runs to `max_new_tokens`."""
        self.model, self.device, self._load_chat = model, pick_device(device), load_chat
        on_gpu = self.device.type == "cuda"
        self.dtype = str(dtype or ("bfloat16" if on_gpu else "float32")).removeprefix("torch.")
        if self.dtype not in ("bfloat16", "float32"):  # squared ReLU overflows float16
            raise BitMTPError(f"dtype must be bfloat16 or float32, not {self.dtype}")
        kernels = kernels or ("triton" if on_gpu else "reference")
        self._graphs = on_gpu and kernels == "triton"
        self._lock, self._request = threading.RLock(), object()
        self._decoder: Decoder | None = None
        operations = import_module(f"bitmtp.kernels.{kernels}")
        self.transformer = Transformer(model, operations, self.device, getattr(torch, self.dtype))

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
        """Load a model folder, a training run or a Hub model. `options` are `dtype` and `kernels`."""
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
    ) -> Generation:
        """Continue a text or token ids, or answer chat messages. Decoding is greedy, so `seed` has no effect."""
        if temperature != 0:
            raise BitMTPError("sampling is not implemented: temperature must be 0")
        stream = self.stream(prompt, decode, max_new_tokens, stop)
        with self._lock:  # so that threads take turns
            for _ in stream:
                pass
        return stream.generation

    def stream(
        self,
        prompt: Prompt,
        decode: str | Mode | None = None,
        max_new_tokens: int = 256,
        stop: str | Sequence[str] | None = None,
    ) -> Stream:
        """As `generate`, piece by piece. A later request ends this one."""
        mode, ids = self.mode(decode), self.encode(prompt)
        stops = [stop] if isinstance(stop, str) else list(stop or ())
        if not all(isinstance(text, str) and text for text in stops):
            raise BitMTPError("each stop string must be text of at least one character")
        if not isinstance(max_new_tokens, int) or max_new_tokens < 0:
            raise BitMTPError(f"max_new_tokens must be a whole number from 0 on, not {max_new_tokens!r}")
        limit = min(len(ids) + max_new_tokens, self.model.architecture.context)
        transcript = Transcript(self.chat if self._load_chat or stops else None, stops, limit - len(ids))
        return Stream(transcript.generation, self._run(ids, mode, limit, transcript))

    def logits(self, token_ids: Sequence[int]) -> Tensor:
        """Causal fp32 logits [len, vocabulary], on the engine's device."""
        ids = self._checked(token_ids, room=0)
        with self._turn():
            return self.decoder(len(ids), MODES["ar"]).logits(ids)

    def mode(self, decode: str | Mode | None) -> Mode:
        """The named mode, or the fastest lossless one that this model supports."""
        if decode is None:
            return MODES["spec" if self.model.drafting else "ar"]
        mode = decode if isinstance(decode, Mode) else MODES.get(decode)
        if mode is None:
            raise BitMTPError(f"decode must be one of {', '.join(MODES)}, not {decode!r}")
        if mode.drafts and self.model.drafting is None:
            raise BitMTPError(
                f"decode={mode.name} needs drafts, and this model was not trained to make them: "
                "use decode=ar, or train it with objective=mtp"
            )
        return mode

    def encode(self, prompt: Prompt) -> list[int]:
        """A prompt's token ids, checked against the vocabulary and the context."""
        given: Any = prompt
        if isinstance(prompt, str):
            self._refuse_hopeless(len(prompt))
            given = self.chat.encode(prompt)
        elif len(prompt) and all(isinstance(message, dict) for message in prompt):
            self._refuse_hopeless(sum(len(str(message.get("content"))) for message in given))
            given = self.chat.encode_prompt(given)
        return self._checked(given, room=1)

    def decoder(self, length: int, mode: Mode) -> Decoder:
        """The decoder, rebuilt with a larger cache if sequences of this length would not fit."""
        block_size = self.model.drafting.block_size if self.model.drafting else 1
        slots = length + max(PREFILL_ROWS, pass_width(mode, block_size) + block_size)
        if self._decoder is None or self._decoder.capacity < slots:
            self._decoder = None  # free the old cache first
            capacity = -(-slots // CACHE_STEP) * CACHE_STEP
            self._decoder = Decoder(self.transformer, self.model.drafting, 1, capacity, self._graphs)
        return self._decoder

    def _refuse_hopeless(self, characters: int) -> None:
        """Spares tokenising a text that could not fit even in the longest tokens."""
        context = self.model.architecture.context
        if characters > context and characters > context * self.chat.longest_token:
            raise BitMTPError(f"the prompt has {characters} characters, too many for the model's context of {context}")

    def _checked(self, token_ids: Sequence[int], room: int) -> list[int]:
        context, vocabulary = self.model.architecture.context, self.transformer.config.vocab_size
        if len(token_ids) + room > context:
            raise BitMTPError(f"the prompt has {len(token_ids)} tokens, too many for the model's context of {context}")
        try:
            ids = [operator.index(token) for token in token_ids]
        except TypeError:
            raise BitMTPError("a prompt is text, a list of chat messages or a list of token ids") from None
        if not ids:
            raise BitMTPError("the prompt is empty")
        if outside := [token for token in ids if not 0 <= token < vocabulary]:
            raise BitMTPError(f"token id {outside[0]} is outside the model's vocabulary of {vocabulary}")
        return ids

    def _run(self, ids: list[int], mode: Mode, limit: int, transcript: Transcript) -> Iterator[str]:
        generation = transcript.generation
        if limit == len(ids):
            transcript.finish("length")
            return
        with self._turn() as request:
            decoder = self.decoder(limit, mode)
            decoder.prepare(mode)
            started = self._clock()
            decoder.prefill([ids], [limit])
            prefilled = self._clock()
        generation.prefill_seconds = prefilled - started
        passes = decoder.decode(mode)
        while generation.finish_reason is None:
            with self._turn(request):
                (tokens,) = next(passes)
            piece = transcript.extend(tokens)
            generation.decode_seconds = perf_counter() - prefilled
            if piece:
                yield piece

    @contextmanager
    def _turn(self, request: object | None = None) -> Iterator[object]:
        """Use of the one state and cache, for a new request or for one that no other has displaced."""
        with self._lock, torch.no_grad(), torch.cuda.device(self.device if self.device.type == "cuda" else -1):
            if request is None:
                self._request = object()
            elif request is not self._request:
                raise BitMTPError("a later request took over this engine; it serves one at a time")
            yield self._request

    def _clock(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return perf_counter()
