"""Telling a reply's reasoning, content and tool calls apart, alike when it is streamed and when it is whole."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

from bitmtp.models.messages import END_THINK, THINK, from_json, split_reasoning

CALL, END_CALL = "<tool_call>", "</tool_call>"
TAG_BEGINNINGS = {tag[:length] for tag in (THINK, END_THINK, CALL) for length in range(1, len(tag))}
CALL_START, CALL_END = re.compile(rf"{CALL}\s*"), re.compile(rf"\s*(?:{END_CALL}\s*|\Z)")


class Call(NamedTuple):
    name: str
    arguments: str  # JSON


class Parts(NamedTuple):
    reasoning: str
    content: str
    calls: list[Call]


def parse_reply(text: str, starts_in_reasoning: bool, tools: Collection[str]) -> Parts:
    """A call that is malformed, or that names none of the `tools`, stays text."""
    reasoning, answer = split_reasoning(text, starts_in_reasoning)
    if not tools:
        return Parts(reasoning, answer, [])
    if calls := _calls(from_json(answer), tools, needs_arguments=True):  # Llama 3 and Mistral write no tags
        return Parts(reasoning, "", calls)
    kept, position = [], 0
    for start in CALL_START.finditer(answer):
        with suppress(ValueError, RecursionError):
            value, length = json.JSONDecoder().raw_decode(answer, start.end())
            end = CALL_END.match(answer, length)
            if start.start() >= position and end and (found := _calls(value, tools)):
                kept.append(answer[position : start.start()])
                calls, position = calls + found, end.end()
    content = "".join(kept) + answer[position:]
    return Parts(reasoning, content.rstrip() if calls else content, calls)


def parse_beginning(text: str, starts_in_reasoning: bool, tools: Collection[str]) -> Parts:
    """What `parse_reply` is sure to begin with, however `text` goes on. All from the first call waits for the end."""
    before, bracket, after = text.rpartition("<")
    if bracket + after in TAG_BEGINNINGS:
        text = before
    reasoning, answer = split_reasoning("" if text.isspace() else text, starts_in_reasoning)
    if tools:
        answer = "" if answer.lstrip().startswith(("{", "[")) else answer.partition(CALL)[0].rstrip()
    return Parts(reasoning, answer, [])


def _calls(value: Any, tools: Collection[str], needs_arguments: bool = False) -> list[Call]:
    """From one call or a list of them. None, unless all are well formed."""
    calls = []
    for call in value if isinstance(value, list) else [value]:
        if not (isinstance(call, dict) and isinstance(name := call.get("name"), str) and name in tools):
            return []
        arguments = from_json(call.get("arguments", call.get("parameters", None if needs_arguments else {})))
        if not isinstance(arguments, dict):
            return []
        try:  # Python reads NaN and halves of surrogate pairs, which clients do not
            calls.append(Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode()))
        except (ValueError, RecursionError):
            return []
    return calls
