"""Bad requests, and those that may not be the user's own."""

import json
import socket

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bitmtp import Engine
from bitmtp.server.protocol import NEUTRAL, ChatBody, TextBody

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
GOOD = {CHAT: {"messages": [{"role": "user", "content": "Hi"}]}, TEXT: {"prompt": "Hi"}}
JSON = {"Content-Type": "application/json"}
TOOLS = [{"type": "function", "function": {"name": "add"}}]
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["role", "function", "name"]), inner),
    max_leaves=4,
)


def post(server, path, **fields):
    return server.http.post(path, content=json.dumps(GOOD[path] | {"max_tokens": 1} | fields), headers=JSON)


def error_of(response, status):
    assert response.status_code == status, response.text
    assert response.json()["error"].keys() == {"message", "type", "param", "code"} and len(response.text) < 1000
    return response.json()["error"]["message"]


def calling(arguments):
    return [{"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": arguments}}]}]


@pytest.mark.parametrize(
    "path, fields, named",
    [
        (CHAT, {"frequency_penalty": 0.5}, "frequency_penalty is not supported"),
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format is not supported"),
        (CHAT, {"tempurature": 1}, "tempurature is not supported"),
        (CHAT, {"tools": TOOLS, "tool_choice": "required"}, "tool_choice is not supported"),
        (CHAT, {"tools": TOOLS, "parallel_tool_calls": False}, "parallel_tool_calls is not supported"),
        (CHAT, {"tools": [{"function": {"name": "add", "strict": True}}]}, "strict is not supported"),
        (CHAT, {"chat_template_kwargs": {"date": "today"}}, "date is not supported"),
        (CHAT, {"reasoning_effort": "high"}, "reasoning_effort"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": [{"role": "narrator", "content": "Hi"}]}, "no known role"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "not text"),
        (CHAT, {"messages": calling('{"a": "\\ud800"}')}, "broken Unicode"),
        (CHAT, {"messages": calling('{"a":' * 700 + "1" + "}" * 700)}, "nested too deeply"),
        (CHAT, {"tools": [{"type": "web_search"}]}, "JSON schema with a name"),
        (CHAT, {"messages": GOOD[CHAT]["messages"] * 4097}, "at most 4096"),
        (CHAT, {"tools": TOOLS * 513}, "at most 512"),
        (TEXT, {"suffix": "."}, "suffix is not supported"),
        (TEXT, {"best_of": 2}, "best_of is not supported"),
        (TEXT, {"prompt": "\ud800"}, "not valid JSON"),
        (TEXT, {"temperature": float("nan")}, "not valid JSON"),
        (TEXT, {"temperature": -1}, "temperature"),
        (TEXT, {"temperature": "x" * 5000}, "temperature"),
        (TEXT, {"prompt": ""}, "empty"),
        (TEXT, {"prompt": []}, "prompt"),
        (TEXT, {"prompt": GOOD[CHAT]["messages"]}, "text or token ids"),
        (TEXT, {"prompt": [1, 10**30]}, "outside the model's vocabulary"),
        (TEXT, {"prompt": ["Hi", "word " * 20_000]}, "too many for the model's context"),
        (TEXT, {"n": 129}, "128"),
        (TEXT, {"prompt": ["Hi"] * 9, "n": 128}, "1152 sequences, and the limit is 1024"),
        (TEXT, {"prompt": ["Hi"] * 8, "n": 128, "logprobs": 20, "max_tokens": 100}, "2,150,400 logprobs"),
        (TEXT, {"logprobs": 21}, "20"),
        (TEXT, {"stop": ["a"] * 33}, "32"),
        (TEXT, {"stop": "a" * 257}, "256"),
    ],
)
def test_a_bad_field_is_named(server, path, fields, named):
    assert named in error_of(post(server, path, **fields), 400)


def test_neutral_values_change_nothing(server):
    neutral = {name: values[0] for name, values in NEUTRAL.items()} | {"user": "ada", "audio": None, "stop": None}
    for path in GOOD:
        assert post(server, path, **neutral).json()["choices"] == post(server, path).json()["choices"]


@given(
    st.sampled_from(
        [(path, name) for path, body in ((CHAT, ChatBody), (TEXT, TextBody)) for name in body.model_fields]
    ),
    ANY_JSON,
)
def test_no_value_is_the_servers_fault(server, field, value):
    path, name = field
    assert post(server, path, **{name: value}).status_code in (200, 400)


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"[" * 100_000, b'{"prompt": "\xe9"}', '{"prompt": "a"}'.encode("utf-16")], ids=len
)
def test_a_body_that_is_no_json_object(server, body):
    assert "JSON" in error_of(server.http.post(TEXT, content=body, headers=JSON), 400)


def test_a_body_as_windows_saves_it(server):
    body = json.dumps(GOOD[TEXT] | {"max_tokens": 1}, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    assert server.http.post(TEXT, content=body, headers=JSON).json()["choices"] == post(server, TEXT).json()["choices"]


def test_a_template_that_raises(server, engine, monkeypatch):
    monkeypatch.setattr(engine.chat.tokenizer, "chat_template", "{{ raise_exception('roles must alternate') }}")
    assert "roles must alternate" in error_of(post(server, CHAT), 400)


def test_a_large_body_is_refused_before_it_comes(server):
    with socket.create_connection(server.address) as connection:
        head = f"POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: 4000001"
        connection.sendall(f"{head}\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert "4 MB" in error_of(server.http.post(TEXT, content=iter([b" " * 10**6] * 5), headers=JSON), 413)


def test_unknown_routes(server):
    assert "/v1/embeddings" in error_of(server.http.post("/v1/embeddings", json={}), 404)
    assert "GET" in error_of(server.http.get(CHAT), 405)


@pytest.mark.parametrize(
    "headers, status",
    [
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "[::1]:8000", "Content-Type": "Application/JSON; charset=utf-8"}, 200),
        ({"Host": "page.example"}, 403),
        ({"Host": "127.0.0.1.page.example", "Origin": "http://127.0.0.1.page.example"}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Content-Type": "text/plain; application/json"}, 415),
        ({"Content-Type": ""}, 415),
    ],
)
def test_without_a_key_web_pages_are_refused(server, headers, status):
    assert server.http.post(TEXT, json=GOOD[TEXT] | {"max_tokens": 1}, headers=headers).status_code == status


def test_a_key(serving, run):
    with serving(Engine.from_pretrained(run), key="sesame") as server:
        assert server.client.completions.create(model="", prompt="Hi", extra_headers={"Host": "gpu.example"}).choices
        assert server.http.get("/health").json() == {"status": "ok", "queued": 0}
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="sesam").models.list()
        for value in (b"", b"Bearer", b"Basic sesame", b"Bearer sesame\xe9"):
            refusal = server.http.post(TEXT, json=GOOD[TEXT], headers={b"Authorization": value})
            assert "sesame" not in error_of(refusal, 401)
