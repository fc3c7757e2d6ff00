import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bitmtp.engine.output import Transcript
from bitmtp.engine.state import Outcome
from bitmtp.models.chat import Chat
from tests.helpers import small_chat
from tests.templates import LAYOUTS, real_chat

CHAT = small_chat()
LETTERS = "ab é猫"  # some take several tokens


@settings(max_examples=400)
@given(st.text(LETTERS, max_size=12), st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=2), st.data())
def test_the_earliest_end_wins_however_passes_group_the_tokens(text, stops, data):
    tokens = CHAT.encode(text)
    cap = data.draw(st.integers(1, len(tokens) + 2))
    ends = [n for n in range(len(tokens) + 1) if n == cap or any(stop in CHAT.decode(tokens[:n]) for stop in stops)]
    kept = tokens[: min(ends, default=None)]
    stop_at = [CHAT.decode(kept).index(stop) for stop in stops if stop in CHAT.decode(kept)]

    transcript, pieces, coming = Transcript(CHAT, stops, cap), [], [*tokens, CHAT.eos_ids[0], 70, 71]
    while (out := transcript.generation).finish_reason is None:
        count = data.draw(st.integers(1, 8))
        pieces.append(transcript.extend(Outcome(count, 7, count - 1, coming[:count])))
        del coming[:count]
    assert out.token_ids == kept
    assert "".join(pieces) == out.text == CHAT.decode(kept)[: min(stop_at, default=None)]
    assert out.finish_reason == ("length" if ends and not stop_at else "stop")
    assert out.decoded == len(kept) + (not ends)


def streamed(chat, tokens, stops=(), prompt="How", **options):
    transcript = Transcript(chat, stops, len(tokens), prompt_ids=chat.encode(prompt), **options)
    out, pieces = transcript.generation, []
    for token in tokens:
        pieces += [] if out.finish_reason else [transcript.extend(Outcome(1, 0, 0, [token]))]
    assert "".join(pieces) == out.text
    return out


@pytest.mark.parametrize("prompt", ["def f():\n", "How", "<s>"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_streamed_text_is_the_decoding_of_transformers_whatever_the_bytes(layout, prompt):
    chat, rng = real_chat("qwen3", layout), random.Random(layout + prompt)
    size, opening = len(chat.tokenizer), chat.encode(prompt)
    texts = [chat.encode(text)[layout != "bytes" :] for text in ("猫", "🙂", "\n", "  ", "\ufffd", "a<s>")]
    for _ in range(300):
        runs = [rng.choice([rng.choice(texts), [rng.randrange(256)], [rng.randrange(size + 20)]]) for _ in range(5)]
        tokens = [token for run in runs for token in run if token not in chat.eos_ids]
        before, whole = (chat.tokenizer.decode(ids, skip_special_tokens=True) for ids in (opening, opening + tokens))
        out = streamed(chat, tokens, rng.choice([[], ["never said"]]), prompt)
        assert out.text == "".join(out.pieces) == whole[len(before) :]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_long_run_of_bytes_stops_at_the_first_token_whose_decoding_holds_a_stop_string(layout):
    chat, rng = real_chat("qwen3", layout), random.Random(layout)
    opening, letters = chat.encode("How"), "猫犬🙂\n\ufffd"
    for _ in range(80):
        tokens = chat.encode("a" + "".join(rng.choices(letters, [9, 9, 2, 1, 1], k=20)))
        if rng.random() < 0.3:
            del tokens[rng.randrange(len(tokens))]
        stop = "".join(rng.choices("a" + letters, [2, 9, 9, 2, 1, 2], k=rng.randint(1, 10)))
        texts = [chat.tokenizer.decode(opening + tokens[:count])[len("How") :] for count in range(len(tokens) + 1)]
        count = next((count for count, text in enumerate(texts) if stop in text), len(tokens))
        out = streamed(chat, tokens, [stop])
        assert (out.token_ids, out.text) == (tokens[:count], texts[count].partition(stop)[0])


@pytest.mark.parametrize(("layout", "token"), [("bytes", "ä"), ("metaspace", "<0xE4>"), ("metaspace", "<0x41>")])
def test_a_run_of_bytes_is_not_decoded_again_for_each_token(layout, token, monkeypatch):
    chat, sizes = real_chat("qwen3", layout), []
    decode = chat.decode
    monkeypatch.setattr(chat, "decode", lambda ids, *args, **more: sizes.append(len(ids)) or decode(ids, *args, **more))
    assert len(streamed(chat, [chat.backend.token_to_id(token)] * 500, ["never said"]).text) == 500
    assert sum(sizes) < 2 * 500


@pytest.mark.parametrize("layout", ["bytes", "metaspace"])
@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("<|im_start|>", "A 猫\n"),
        ("\n<|im_start|>user", "A 猫"),
        ("<|im_start|>system", "A 猫\nuser\nMore"),
        ("\n", "A 猫"),
        ("im_start", "A 猫\nuser\nMore"),
    ],
)
def test_a_stop_string_may_hold_special_and_byte_tokens(layout, stop, text):
    chat = real_chat("qwen3", layout)
    out = streamed(chat, chat.encode("<s>A 猫\n<|im_start|>user\nMore"), [stop])
    assert (out.text, out.finish_reason) == (text, "length" if text.endswith("More") else "stop")


@pytest.mark.parametrize("opened", [False, True])
def test_reasoning_is_told_from_the_answer_and_may_be_spared_stop_strings(opened):
    chat = real_chat("qwen3")
    chat.tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    chat, prompt = Chat(chat.tokenizer), "How" + "<think>\n" * opened
    tokens = chat.encode("<think>\n" * (not opened) + "Hmm Q: so\n</think>\n\nTwo Q: more")
    spared, cut = (streamed(chat, tokens, [" Q:"], prompt, stop_in_reasoning=stops) for stops in (False, True))
    assert (spared.reasoning, spared.answer, spared.finish_reason) == ("Hmm Q: so", "Two", "stop")
    assert (cut.reasoning, cut.answer) == ("Hmm", "")
