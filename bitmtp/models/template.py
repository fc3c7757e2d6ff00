"""A model's chat template: the prompt for a conversation, and the text with which a reply continues it."""

import json
import re
from collections.abc import Callable
from datetime import date
from functools import cached_property, lru_cache
from itertools import groupby
from os.path import commonprefix
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerFast

from bitmtp.errors import one_line
from bitmtp.models.messages import END_THINK, THINK, Conversation, Message, Unusable, opens_reasoning, split_reasoning

# What a template reads in place of the clock, so that a prompt is the same on every day. It is Llama 3's own default.
DATE = date(2024, 7, 26)
CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
STAND_IN = "stand0in0"  # text to look for in a rendering; Mistral's templates want call ids of nine characters


class ReplyText(NamedTuple):
    text: str  # it may go on past the end of the turn
    lost_reasoning: bool


class ToolSupport(NamedTuple):
    """Which parts of tool use a template renders. It would silently leave the others out, or refuse them."""

    tools: bool = False
    calls: bool = False
    results: bool = True


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self.tokenizer = tokenizer

    @property
    def date(self) -> date | None:
        return DATE if CLOCK.search(str(self.tokenizer.chat_template)) else None

    def adapted(self, conversation: Conversation) -> Conversation:
        """Tool use that the template cannot render becomes text."""
        messages, tools = conversation
        uses_tools = tools or any("tool_calls" in message or message["role"] == "tool" for message in messages)
        return tools_as_text(conversation, self._tool_support) if uses_tools else conversation

    def prompt(self, conversation: Conversation, thinking: bool | None) -> str:
        """A template may ignore `enable_thinking`: Bonsai's always closes the think block, and R1's always opens it."""
        text = self.render(conversation, thinking, add_generation_prompt=True)
        if thinking and text.rstrip().removesuffix(END_THINK).rstrip().endswith(THINK) and not opens_reasoning(text):
            return text[: text.rindex(THINK)]
        return f"{text}\n{END_THINK}\n\n" if thinking is False and opens_reasoning(text) else text

    def reply(self, history: Conversation, prompt: str, message: Message, thinking: bool | None) -> ReplyText:
        """What the model must write after `prompt`, which is that of `history`, to give `message`."""

        def ending_with(reply: Message) -> str:
            return self.render(Conversation([*history.messages, reply], history.tools), thinking)

        content, opened = message["content"], opens_reasoning(prompt)
        reasoning, answer = split_reasoning(content, opened) if END_THINK in content else ("", content)
        reasoning = message.get("reasoning_content", reasoning).strip()
        may_think = thinking is not False and not prompt.rstrip().endswith(END_THINK)
        if may_think or not reasoning:
            whole = ending_with(message)
            rest = whole[len(prompt) :]
            is_complete = reasoning in rest and answer.strip() in rest and (END_THINK in rest or not opened)
            if whole.startswith(prompt) and is_complete:
                return ReplyText(rest, False)

        # The template writes a finished turn unlike its own prompt, or without its reasoning. Find the answer alone.
        bare = {key: value for key, value in message.items() if key != "reasoning_content"} | {"content": answer}
        if END_THINK in answer:  # Qwen3's would take what precedes the tag for reasoning
            bare["reasoning_content"] = ""
        whole = ending_with(bare)
        writes_block = opened or bool(may_think and thinking and reasoning)
        if whole.startswith(prompt) and not writes_block:
            return ReplyText(whole[len(prompt) :], bool(reasoning))
        header = commonprefix([whole, ending_with({"role": "assistant", "content": STAND_IN}).rsplit(STAND_IN, 1)[0]])
        if writes_block:
            opening = "" if opened else f"{THINK}\n"
            return ReplyText(f"{opening}{reasoning}\n{END_THINK}\n\n{whole[len(header) :]}", False)
        if not prompt.endswith(" "):  # the space after Mistral's [/INST] is the reply's
            header = header.rstrip(" ")
        return ReplyText(whole[len(header) :], bool(reasoning))

    def render(self, conversation: Conversation, thinking: bool | None, **options: Any) -> str:
        if not self.tokenizer.chat_template:
            raise Unusable("of chat messages, since this model's tokenizer has no chat template")
        if thinking is not None:
            options |= {"enable_thinking": thinking, "thinking": thinking}  # DeepSeek and Granite read the second
        try:
            source = _without_clock(self.tokenizer.get_chat_template(tools=conversation.tools))
            return self.tokenizer.apply_chat_template(*conversation, chat_template=source, tokenize=False, **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise Unusable(f"that the chat template refuses: {one_line(error)}") from error

    @cached_property
    def _tool_support(self) -> ToolSupport:
        """A part is supported if changing its name or text changes the rendering."""

        def shows(conversation: Callable[[str], Conversation]) -> bool:
            try:
                return self.render(conversation("a"), None) != self.render(conversation("b"), None)
            except Unusable:
                return False

        def asking(tool: str, *turns: Message) -> Conversation:
            schema = {"name": tool, "description": "", "parameters": {"type": "object", "properties": {}}}
            return Conversation([{"role": "user", "content": "?"}, *turns], [{"type": "function", "function": schema}])

        def call(name: str) -> Message:
            made = {"id": STAND_IN, "type": "function", "function": {"name": name, "arguments": {name: name}}}
            return {"role": "assistant", "content": "", "tool_calls": [made]}

        calls = shows(lambda name: asking("a", call(name)))
        before = call("a") if calls else {"role": "assistant", "content": "?"}
        result = {"role": "tool", "name": "a", "tool_call_id": STAND_IN}
        return ToolSupport(shows(asking), calls, shows(lambda text: asking("a", before, result | {"content": text})))


def tools_as_text(conversation: Conversation, support: ToolSupport) -> Conversation:
    """The tags are Qwen's."""
    messages: list[Message] = []
    for role, group in groupby(conversation.messages, lambda message: message["role"]):
        run = list(group)
        if role == "tool" and not support.results:
            results = (_tagged("tool_response", message["content"]) for message in run)
            messages.append({"role": "user", "content": "\n".join(results)})
        else:
            messages += run if support.calls else map(_calls_as_text, run)
    if support.tools or not conversation.tools:
        return Conversation(messages, conversation.tools)
    system = [messages.pop(0)["content"]] if messages and messages[0]["role"] == "system" else []
    described = _tagged("tools", "\n".join(json.dumps(tool, ensure_ascii=False) for tool in conversation.tools))
    return Conversation([{"role": "system", "content": "\n\n".join([*system, described])}, *messages], None)


def _calls_as_text(message: Message) -> Message:
    plain = dict(message)
    calls = [_tagged("tool_call", json.dumps(c["function"], ensure_ascii=False)) for c in plain.pop("tool_calls", ())]
    return plain | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"


@lru_cache
def _without_clock(template: str) -> str:
    return CLOCK.sub(lambda call: repr(DATE.strftime(call[2])), template)
