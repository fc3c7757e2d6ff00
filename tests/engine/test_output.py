from hypothesis import given, settings
from hypothesis import strategies as st

from bitmtp.engine.output import Transcript
from bitmtp.engine.state import Outcome
from tests.helpers import small_chat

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
