"""The bodies of OpenAI's requests, and its errors."""

import json
from codecs import BOM_UTF8
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, ValidationError, model_validator
from pydantic_core import from_json

from bitmtp.engine.sampling import Sampling
from bitmtp.errors import one_line
from bitmtp.schema import checked

MAX_N, MAX_MESSAGES, MAX_TOOLS = 128, 4096, 512
MAX_STOPS, MAX_STOP_LENGTH = 32, 256  # the engine's thread looks for each after every token
MAX_ERROR_LENGTH = 400  # an error may quote its input
# Settings that we lack, with the values that ask for nothing.
NEUTRAL: dict[str, list[Any]] = {
    "best_of": [1],
    "frequency_penalty": [0],
    "function_call": ["none"],
    "functions": [[]],
    "ignore_eos": [False],
    "include_obfuscation": [False],
    "logit_bias": [{}],
    "min_p": [0],
    "min_tokens": [0],
    "modalities": [["text"]],
    "presence_penalty": [0],
    "repeat_penalty": [1],
    "repetition_penalty": [1],
    "response_format": [{"type": "text"}],
    "service_tier": ["auto", "default"],
    "store": [False],
    "suffix": [""],
    "typical_p": [1],
    "verbosity": ["medium"],
}
# These never change a reply, whatever their value.
LABELS = {"metadata", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "safety_identifier", "user"}
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.status, self.headers = status, headers
        kind = ERROR_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        shown = message[:MAX_ERROR_LENGTH].encode(errors="backslashreplace").decode()
        self.body = {"error": {"message": shown, "type": kind, "param": param and param[:64], "code": code}}


def unsupported(name: str, *neutral: Any) -> ApiError:
    choices = "".join(f", or pass {json.dumps(value)}" for value in neutral)
    return ApiError(400, f"{name} is not supported: leave it out{choices}", name, "unsupported_parameter")


class Fields(BaseModel):
    """A null stands for the default. A field that is not declared must be neutral."""

    model_config = ConfigDict(allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _without_neutral_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        given = {name: value for name, value in fields.items() if value is not None}
        known = cls.model_fields.keys() | LABELS
        for name, value in given.items():
            if name not in known and value not in (neutral := NEUTRAL.get(name, [])):
                raise unsupported(name, *neutral)
        return given


class StreamOptions(Fields):
    include_usage: bool = False


class TemplateOptions(Fields):
    enable_thinking: bool | None = None


def _as_list(value: Any) -> Any:
    """One text or one list of token ids, or a list of those."""
    return value if isinstance(value, list) and not (value and isinstance(value[0], int)) else [value]


class Body(Fields):
    """What both endpoints take."""

    model: str = ""  # any name means the one that is served
    max_tokens: NonNegativeInt | None = None
    max_completion_tokens: NonNegativeInt | None = None  # its newer name
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = Field(default=None, ge=-1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    n: int = Field(default=1, ge=1, le=MAX_N)
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS, fail_fast=True), BeforeValidator(_as_list)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:  # this parser also refuses deep nesting and halves of surrogate pairs
            fields = from_json(content.removeprefix(BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"the body is not valid JSON in UTF-8: {error}") from None
        if not isinstance(fields, dict):
            raise ApiError(400, "the body must be a JSON object")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise ApiError(400, one_line(error), str(error.errors()[0]["loc"][0])) from None

    @property
    def sequences(self) -> int:
        return self.n

    def max_new_tokens(self, default: int) -> int:
        return next(cap for cap in (self.max_completion_tokens, self.max_tokens, default) if cap is not None)

    def sampling(self, default: Sampling) -> Sampling:
        values = default.model_dump() | self.model_dump(include=set(Sampling.model_fields), exclude_none=True)
        if self.top_k in (0, -1):  # how other servers' clients turn it off
            values["top_k"] = None
        if self.top_p == 0:  # leaves only the top token
            values |= {"top_k": 1, "top_p": 1}
        return checked(Sampling, **values)


class TextBody(Body):
    prompt: Annotated[list[Any], Field(min_length=1), BeforeValidator(_as_list)]
    echo: bool = False
    logprobs: NonNegativeInt | None = None

    @model_validator(mode="after")
    def _holds_text_or_ids(self) -> Self:
        for prompt in self.prompt:
            if not isinstance(prompt, str) and not (isinstance(prompt, list) and set(map(type, prompt)) <= {int}):
                raise ApiError(400, "prompt must be text or token ids, or a list of those", "prompt")
        return self

    @property
    def sequences(self) -> int:
        return self.n * len(self.prompt)


class ChatBody(Body):
    messages: list[dict[str, Any]] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: NonNegativeInt = 0
    tools: list[dict[str, Any]] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none"] | None = None
    chat_template_kwargs: TemplateOptions = TemplateOptions()

    @model_validator(mode="after")
    def _is_supported(self) -> Self:
        """Forcing a call, or the form of one, would need constrained decoding."""
        if self.tool_choice not in ("auto", "none"):
            raise unsupported("tool_choice", "auto", "none")
        if self.offered_tools and not self.parallel_tool_calls:
            raise unsupported("parallel_tool_calls", True)
        if any(
            isinstance(tool.get("function"), dict) and tool["function"].get("strict") for tool in self.offered_tools
        ):
            raise unsupported("tools.function.strict", False)
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        return self

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        return [] if self.tool_choice == "none" else self.tools

    @property
    def thinking(self) -> bool | None:
        return False if self.reasoning_effort else self.chat_template_kwargs.enable_thinking
