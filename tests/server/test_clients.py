"""Other people's clients, unchanged, get what the library gives."""

import json
from itertools import accumulate

import openai
import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.openai_completions import LocalChatCompletion, LocalCompletionsAPI

from bitmtp import Engine
from bitmtp.engine.output import Transcript
from bitmtp.engine.sampling import item_seed
from tests.helpers import questions

CHAT, OTHER_CHAT = questions(2)
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def chat(request, server, monkeypatch):
    """A stream is put together by the `openai` package, from as many events as can be."""
    monkeypatch.setattr("bitmtp.server.worker.COALESCE_SECONDS", 0)

    def ask(messages, **options):
        if not request.param:
            return server.client.chat.completions.create(model="any", messages=messages, **options)
        options["stream_options"] = {"include_usage": True}
        with server.client.chat.completions.stream(model="any", messages=messages, **options) as stream:
            return stream.until_done().current_completion_snapshot

    return ask


@pytest.fixture
def says(engine, monkeypatch):
    """Puts a reply in the model's mouth, since it knows no tools."""

    def say(text):
        ids, extend = [*engine.chat.encode(text), engine.chat.eos_ids[0]], Transcript.extend

        def scripted(self, outcome):
            return extend(self, outcome._replace(tokens=ids[self.generation.decoded :][: len(outcome.tokens)]))

        monkeypatch.setattr(Transcript, "extend", scripted)

    return say


@pytest.mark.parametrize(
    "options, library",
    [
        ({}, {"max_new_tokens": 24}),
        ({"max_completion_tokens": 200, "max_tokens": 1}, {"max_new_tokens": 200}),
        ({"max_tokens": 200, "stop": " = "}, {"max_new_tokens": 200, "stop": " = "}),
        ({"temperature": 1.5, "top_p": 0}, {"max_new_tokens": 24}),
        (
            {"temperature": 1.5, "top_p": 0.9, "seed": 7, "extra_body": {"top_k": 5}},
            {"max_new_tokens": 24, "temperature": 1.5, "top_p": 0.9, "seed": 7, "top_k": 5},
        ),
    ],
)
def test_chat(chat, engine, options, library):
    reply, expected = chat(CHAT, **options), engine.generate(CHAT, **library)
    (choice,), prompt_tokens = reply.choices, len(engine.encode(CHAT))
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert (choice.finish_reason, choice.logprobs, reply.model) == (expected.finish_reason, None, "our/model")
    usage = reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens
    assert usage == (prompt_tokens, expected.decoded, prompt_tokens + expected.decoded)


def test_each_choice_has_its_seed_and_logprobs(chat, engine):
    reply = chat(CHAT, n=3, seed=5, temperature=2, logprobs=True, top_logprobs=2)
    assert len({choice.message.content for choice in reply.choices}) == 3
    for index, choice in enumerate(reply.choices):
        expected = engine.generate(CHAT, max_new_tokens=24, temperature=2, seed=item_seed(index, 5), logprobs=2)
        assert (choice.index, choice.message.content) == (index, expected.text)
        entries = choice.logprobs.content
        assert [entry.logprob for entry in entries] == [token.logprob for token in expected.logprobs]
        tops = [[top.logprob for top in entry.top_logprobs] for entry in entries]
        assert tops == [[logprob for _, logprob in token.top] for token in expected.logprobs]
        spelt = b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace")
        assert spelt == engine.chat.decode(expected.token_ids, special=True)


def test_reasoning_and_tool_calls_go_out_and_come_back(chat, says, engine):
    says('<think>\nSTOP?\n</think>\n\nAdding.\n<tool_call>\n{"name": "add", "arguments": {"a": "é"}}\n</tool_call>')
    options = {"max_tokens": 150, "stop": "STOP", "extra_body": {"tools": [TOOL]}}
    (choice,) = chat(CHAT, **options).choices
    message, (call,) = choice.message, choice.message.tool_calls
    assert (message.reasoning_content, message.content, choice.finish_reason) == ("STOP?", "Adding.", "tool_calls")
    assert (call.type, call.function.name, json.loads(call.function.arguments)) == ("function", "add", {"a": "é"})

    result = {"role": "tool", "tool_call_id": call.id, "content": "3"}
    as_object = {"role": "assistant", "content": "Adding.", "tool_calls": [{"name": "add", "arguments": {"a": "é"}}]}
    counted = chat([*CHAT, message.model_dump(), result], **options).usage.prompt_tokens
    assert counted == len(engine.encode([*CHAT, as_object, result], [TOOL]))

    (choice,) = chat(CHAT, tool_choice="none", **options).choices
    assert choice.message.content.endswith("</tool_call>") and not choice.message.tool_calls


def test_thinking_can_be_turned_off(server, engine, monkeypatch):
    template = engine.chat.tokenizer.chat_template + "<think>"
    monkeypatch.setattr(engine.chat.tokenizer, "chat_template", template)

    def message(**options):
        return server.client.chat.completions.create(model="", messages=CHAT, **options).choices[0].message

    opened, closed = (engine.generate(CHAT, max_new_tokens=24, thinking=thinking) for thinking in (None, False))
    assert (message().reasoning_content, message().content) == (opened.reasoning, "")
    assert message(reasoning_effort="none").content == closed.text != ""
    assert message(extra_body={"chat_template_kwargs": {"enable_thinking": False}}).content == closed.text


@pytest.mark.parametrize("as_ids", [False, True])
def test_each_form_of_prompt(server, engine, as_ids):
    texts = ["Ada has", "Ben has 4"]
    prompts = list(map(engine.encode, texts)) if as_ids else texts
    first, second = (out.text for out in engine.generate_many(texts, max_new_tokens=24))
    assert server.client.completions.create(model="", prompt=prompts[0]).choices[0].text == first
    reply = server.client.completions.create(model="", prompt=prompts, n=2)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate([first, first, second, second]))
    assert reply.usage.prompt_tokens == sum(len(engine.encode(text)) for text in texts)


@pytest.mark.parametrize("max_tokens", [0, 12])
@pytest.mark.parametrize("stream", [False, True])
def test_echo_with_logprobs(server, engine, max_tokens, stream, monkeypatch):
    monkeypatch.setattr("bitmtp.server.worker.COALESCE_SECONDS", 0)
    prompt = engine.chat.render(CHAT)
    ids, expected = engine.encode(prompt), engine.generate(prompt, max_new_tokens=max_tokens, logprobs=2)
    options = {"max_tokens": max_tokens, "stream": stream, "echo": True, "logprobs": 2}
    reply = server.client.completions.create(model="", prompt=ids, **options)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    tokens, logprobs, tops, offsets = (
        [entry for choice in choices if choice.logprobs for entry in getattr(choice.logprobs, field)]
        for field in ("tokens", "token_logprobs", "top_logprobs", "text_offset")
    )
    assert "".join(choice.text for choice in choices) == "".join(tokens) == prompt + expected.text
    assert offsets == list(accumulate(map(len, tokens[:-1]), initial=0))
    assert (logprobs[0], tops[0], choices[-1].finish_reason) == (None, None, "length")
    assert sum(logprobs[1 : len(ids)]) == pytest.approx(engine.likelihoods([(ids[:1], ids[1:])])[0][0], abs=1e-3)
    assert logprobs[len(ids) :] == [token.logprob for token in expected.logprobs]
    assert [top[token] for top, token in zip(tops[1:], tokens[1:], strict=True)] == logprobs[1:]


def test_no_tokens_at_all(server):
    (choice,) = server.client.completions.create(model="", prompt="Ada", max_tokens=0).choices
    assert (choice.text, choice.finish_reason) == ("", "length")


def test_models(server, engine):
    (model,) = server.client.models.list()
    assert (model.id, model.max_model_len) == ("our/model", engine.model.architecture.context)
    assert server.client.models.retrieve("our/model") == model
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("another")


def test_the_servers_sampling_is_the_default(serving, run):
    engine = Engine.from_pretrained(run)
    with serving(engine, temperature=2, top_k=3) as server:
        for given, meant in [({}, {"top_k": 3}), ({"top_k": -1}, {}), ({"temperature": 0}, {"temperature": 0})]:
            reply = server.client.completions.create(model="", prompt="Ada", seed=1, extra_body=given)
            assert reply.choices[0].text == engine.generate("Ada", None, 24, seed=1, **{"temperature": 2} | meant).text


@pytest.mark.parametrize("options", [{}, {"batch_size": 2, "num_concurrent": 2}, {"tokenized_requests": False}])
def test_lm_eval(server, engine, run, options):
    lm = LocalCompletionsAPI(f"{server.url}/v1/completions", model=str(run / "model"), max_retries=1, **options)
    prompts = [engine.chat.render(chat) for chat in (CHAT, OTHER_CHAT)]
    asked = [Instance("generate_until", {}, (text, {"until": ["="], "max_gen_toks": 30}), 0) for text in prompts]
    assert lm.generate_until(asked) == [out.text for out in engine.generate_many(prompts, None, 30, "=")]

    whole = engine.generate(prompts[0])  # what follows it is EOS, which the library's tokens leave out
    assert whole.finish_reason == "stop"
    texts = [whole.text, " some other words"]
    found = lm.loglikelihood([Instance("loglikelihood", {}, (prompts[0], text), 0) for text in texts])
    expected = engine.likelihoods([lm._encode_pair(prompts[0], text) for text in texts])
    assert [greedy for _, greedy in found] == [greedy for _, greedy in expected]
    assert [value for value, _ in found] == pytest.approx([value for value, _ in expected], abs=1e-4)


def test_lm_evals_chat_client(server, engine):
    lm = LocalChatCompletion(f"{server.url}/v1/chat/completions", model="any", max_retries=1)
    asked = Instance("generate_until", {}, (lm.apply_chat_template(CHAT), {"until": ["="], "max_gen_toks": 30}), 0)
    assert lm.generate_until([asked]) == [engine.generate(CHAT, None, 30, "=").text]


def test_evalplus(server, engine):
    from evalplus.provider import make_model

    options = {"base_url": f"{server.url}/v1", "instruction_prefix": "Solve:", "temperature": 0.0}
    decoder = make_model("any", "openai", "humaneval", **options)
    messages = [
        {"role": "system", "content": "You are a helpful assistant good at coding."},
        {"role": "user", "content": "Solve:\n```python\ndef f():\n```"},
    ]
    expected = engine.generate(messages, max_new_tokens=decoder.max_new_tokens).text
    assert decoder.codegen("def f():", do_sample=False, num_samples=1) == [expected]
