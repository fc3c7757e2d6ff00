"""From a record, in any of the usual layouts, to chat messages."""

import json
from typing import Any, NamedTuple

from bitmtp.data.formats import Record
from bitmtp.data.settings import Columns
from bitmtp.models.chat import Message

CHATS = ("messages", "conversations", "conversation")
EXCHANGES = (
    ("question", "answer"),
    ("problem", "solution"),
    ("prompt", "completion"),
    ("query", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "response"),
    ("input", "output"),
)
FIRST_KEYS = ("type", "name", "description")
ROLES = {
    "system": "system", "developer": "system",
    "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "model": "assistant", "function_call": "assistant",
    "tool": "tool", "function": "tool", "observation": "tool",
}  # fmt: skip


class Unusable(Exception):
    """A record that cannot be trained on. The message completes "3 records ..."."""


class Conversation(NamedTuple):
    messages: list[Message]  # `weight` is 0 on a reply that is only context
    tools: list[Record] | None

    def with_tools_as_text(self) -> "Conversation":
        """For a chat template that knows no tools, and would silently leave them out. The tags are Qwen's."""
        messages = []
        for message in self.messages:
            calls = [_tagged("tool_call", [call["function"]]) for call in message.get("tool_calls", ())]
            plain = {key: value for key, value in message.items() if key != "tool_calls"}
            messages.append(plain | {"content": "\n".join(filter(None, [message["content"], *calls]))})
        if self.tools:
            system = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
            messages.insert(0, {"role": "system", "content": "\n\n".join([*system, _tagged("tools", self.tools)])})
        return Conversation(messages, None)


def conversation(record: Record, columns: Columns) -> Conversation:
    fields = {_plain(key): value for key, value in record.items() if value is not None}
    if len(fields) < sum(value is not None for value in record.values()):
        fields |= {key: value for key, value in record.items() if key in fields}  # `answer` wins over `Answer`
    messages = [_message(turn) for turn in _turns(fields, columns)]
    system = fields.get(_plain(columns.system or "system"))
    if isinstance(system, str) and not any(message["role"] == "system" for message in messages):
        messages.insert(0, {"role": "system", "content": system})
    messages = [message for message in messages if message["role"] != "system" or message["content"].strip()]
    if not any(message["role"] == "assistant" and message.get("weight") != 0 for message in messages):
        raise Unusable("without a reply")
    tools = _parsed(fields.get("tools") or fields.get("functions") or [])
    described = [tool for tool in tools if isinstance(tool, dict)] if isinstance(tools, list) else []
    return Conversation(messages, [_as_function(tool) for tool in described] or None)


def with_some_reply(record: Record, columns: Columns) -> Record:
    """For a drafter, which needs only prompts: a record that ends without a reply gains one, to be written anew."""
    names = {_plain(key): key for key, value in record.items() if value is not None}
    for name in [_plain(columns.messages)] if columns.messages else CHATS:
        if name in names and isinstance(turns := _parsed(record[names[name]]), list):
            ends_open = bool(turns) and _message(turns[-1])["role"] != "assistant"
            return record | {names[name]: [*turns, *[{"role": "assistant", "content": "?"}] * ends_open]}
    pairs = [(_plain(columns.prompt), _plain(columns.reply))] if columns.prompt else EXCHANGES
    asked = [pair for pair in pairs if pair[0] in names]
    return record if not asked or any(reply in names for _, reply in asked) else record | {asked[0][1]: "?"}


def _turns(fields: Record, columns: Columns) -> list[Any]:
    chats: tuple[str, ...] = CHATS
    exchanges: tuple[tuple[str, str], ...] = EXCHANGES
    if columns.messages:
        chats, exchanges = (_plain(columns.messages),), ()
    elif columns.prompt and columns.reply:
        chats, exchanges = (), ((_plain(columns.prompt), _plain(columns.reply)),)
    for name in chats:
        if isinstance(turns := _parsed(fields.get(name)), list):
            return turns
    for asked, answered in exchanges:
        if asked in fields and answered in fields:
            return _exchange(fields, asked, answered)
    known = ", ".join([*chats, *map("/".join, exchanges)])
    raise Unusable(f"with nothing under {known} (data.columns names others)")


def _exchange(fields: Record, asked: str, answered: str) -> list[Any]:
    """Either side may itself be a list of messages. Alpaca's `history` and `input` belong to the prompt."""
    prompt, reply = fields[asked], fields[answered]
    if _are_messages(prompt):
        turns = [turn | {"weight": 0} for turn in prompt]
    else:
        extra = "" if "input" in (asked, answered) else _text(fields.get("input"))
        history = _parsed(fields.get("history"))
        pairs = [pair for pair in history if isinstance(pair, list)] if isinstance(history, list) else []
        turns = [{"role": r, "content": text} for p in pairs for r, text in zip(("user", "gpt"), p, strict=False)]
        turns.append({"role": "user", "content": "\n\n".join(filter(str.strip, [_text(prompt), extra]))})
    return turns + (reply if _are_messages(reply) else [{"role": "assistant", "content": reply}])


def _message(turn: Any) -> Message:
    stated = _plain(turn.get("role", turn.get("from"))) if isinstance(turn, dict) else None
    if stated not in ROLES:
        raise Unusable("with a message that has no known role")
    content, calls = (
        turn.get("content", turn.get("value")),
        _parsed(turn.get("tool_calls") or turn.get("function_call")),
    )
    if stated == "function_call":  # ShareGPT's way
        content, calls = None, _parsed(content)
    message = {key: value for key, value in turn.items() if value is not None and key != "tool_calls"}
    message |= {"role": ROLES[stated], "content": _text(content)}
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    elif not message["content"].strip():
        if message["role"] == "user":
            raise Unusable("with an empty prompt")
        message["weight"] = 0  # it would teach silence
    return message


def _tool_call(call: Any) -> Record:
    function = call.get("function", call) if isinstance(call, dict) else None
    if isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"]:
        arguments = _parsed(function.get("arguments") or {})
        if isinstance(arguments, dict):
            return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    raise Unusable("with a tool call that lacks a name or JSON arguments")


def _as_function(tool: Record) -> Record:
    return _in_usual_order(tool if "function" in tool else {"type": "function", "function": tool})


def _in_usual_order(schema: Any) -> Any:
    """A tool's description becomes text, which must not depend on how its file orders keys."""
    if not isinstance(schema, dict):
        return [_in_usual_order(item) for item in schema] if isinstance(schema, list) else schema
    keys = [key for key in FIRST_KEYS if key in schema] + sorted(schema.keys() - FIRST_KEYS)
    return {key: _in_usual_order(schema[key]) for key in keys}


def _text(content: Any) -> str:
    """Content may be missing, a list of parts, or an answer saved as a number."""
    if isinstance(content, list):
        return "".join(map(_text, content))
    if isinstance(content, dict) and isinstance(content.get("text"), str):
        return content["text"]
    if content is None or content != content:  # NaN is how pandas writes nothing
        return ""
    if not isinstance(content, str | int | float):
        raise Unusable("with content that is not text")
    return str(content)


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) and "role" in item for item in value)


def _parsed(value: Any) -> Any:
    """A table's cell, or a call's arguments, may hold JSON as text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError:
        return value


def _tagged(tag: str, objects: list[Record]) -> str:
    return "\n".join([f"<{tag}>", *(json.dumps(item, ensure_ascii=False) for item in objects), f"</{tag}>"])


def _plain(name: object) -> str:
    return str(name).strip().lower()
