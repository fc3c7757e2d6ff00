"""The one reader of chat messages and tools, for training, generation and evaluation."""

import json
from collections.abc import Callable, Sequence
from inspect import isroutine
from typing import Any, NamedTuple

from bitmtp.errors import BitMTPError, one_line

Message = dict[str, Any]
Tool = dict[str, Any] | Callable[..., Any]  # a JSON schema, or a function with type hints and a docstring

RENDERING_VERSION = 2  # goes up when the same messages or records give other ids
THINK, END_THINK = "<think>", "</think>"
ROLES = {
    "system": "system", "developer": "system",
    "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "model": "assistant", "function_call": "assistant",
    "tool": "tool", "function": "tool", "observation": "tool", "ipython": "tool",
}  # fmt: skip
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
KNOWN_KEYS = {
    "role", "from", "content", "value", "name", "weight", "tool_calls", "function_call", "tool_call_id",
    *REASONING_KEYS,
}  # fmt: skip
TEXT_PARTS = ("text", "input_text", "output_text")


class Unusable(BitMTPError):
    """A prompt or a record that cannot be used. `fault` completes "3 records ..."."""

    def __init__(self, fault: str) -> None:
        super().__init__(fault)
        self.fault = fault

    def __str__(self) -> str:
        return f"cannot use a prompt {self.fault}"


class Conversation(NamedTuple):
    """In the form that Transformers' chat templates take. `weight` is 0 on a reply that is only context."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None


def read_conversation(turns: Sequence[Any], tools: Any = None) -> Conversation:
    """From OpenAI's, Transformers' or ShareGPT's messages."""
    described = from_json(tools) or []
    if not isinstance(described, list | tuple):
        described = [described]
    return Conversation(list(filter(None, map(_message, turns))), list(map(read_tool, described)) or None)


def opens_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK)


def split_reasoning(reply: str, opened: bool = False) -> tuple[str, str]:
    """A reply's leading think block, and the answer after it. `opened` says that the prompt ended inside the block."""
    if not opened and not reply.lstrip().startswith(THINK):
        return "", reply
    reasoning, _, answer = reply.lstrip().removeprefix(THINK).partition(END_THINK)
    return reasoning.strip("\n"), answer.lstrip("\n")


def read_role(turn: Any) -> str:
    stated = _stated_role(turn)
    if stated not in ROLES:
        raise Unusable("with a message that has no known role")
    return ROLES[stated]


def read_text(content: Any) -> str:
    """Content may be missing, a list of parts, or an answer saved as a number."""
    if isinstance(content, str):
        return content
    if isinstance(content, list | tuple):
        if sum(not isinstance(part, dict) for part in content) > 1:  # pieces, or alternatives?
            raise Unusable("with a list of texts where one is expected")
        return "".join(map(read_text, content))
    if isinstance(content, dict) and isinstance(content.get("text"), str) and content.get("type", "text") in TEXT_PARTS:
        return content["text"]
    if content is None or content != content:  # NaN is how pandas writes nothing
        return ""
    if not isinstance(content, int | float):
        raise Unusable("with content that is not text")
    return str(content)


def from_json(value: Any) -> Any:
    """A table's cell, or a call's arguments, may hold JSON as text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _stated_role(turn: Any) -> str | None:
    return str(turn.get("role") or turn.get("from")).strip().lower() if isinstance(turn, dict) else None


def _message(turn: Any) -> Message | None:
    """None for a system message without content. Keys that we do not know go to the template as they are."""
    role = read_role(turn)
    message = {key: value for key, value in turn.items() if value is not None}
    content = message.pop("content", message.pop("value", None))
    calls = from_json(message.pop("tool_calls", None)) or from_json(message.pop("function_call", None))
    if _stated_role(turn) == "function_call":  # ShareGPT's way
        content, calls = None, from_json(content)
    if content is None and not calls:
        if role == "user" or message.keys() - KNOWN_KEYS:
            raise Unusable("with a message that has no content")
        if role == "system":
            return None
    if role == "tool" and content is not None and not isinstance(content, str) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    reasonings = [read_text(message.pop(key)) for key in REASONING_KEYS if key in message]
    message |= {"role": role, "content": read_text(content)}
    if any(reasonings):
        message["reasoning_content"] = next(filter(None, reasonings))
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    elif role == "user" and not message["content"].strip():
        raise Unusable("with an empty prompt")
    return message


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and bool(content) and all(isinstance(p, dict) and "type" in p for p in content)


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"]:
        arguments = from_json(function.get("arguments") or function.get("parameters") or {})
        if isinstance(arguments, dict):
            named = {"id": call["id"]} if call.get("id") else {}
            return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    raise Unusable("with a tool call that lacks a name or JSON arguments")


def read_tool(tool: Any) -> dict[str, Any]:
    if isroutine(tool):
        from transformers.utils import get_json_schema

        try:
            return get_json_schema(tool)
        except Exception as error:  # each fault of a docstring or a hint has its own
            raise Unusable(f"with a function that cannot be a tool: {one_line(error)}") from error
    tool = from_json(tool)
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise Unusable("with a tool that is not a JSON schema with a name")
    return {"type": "function", "function": function}
