import re

from bitmtp.data.stories import stories


def test_embedded_test_prompts_never_occur_in_training():
    assert not {story.question for story in stories("train")} & {story.question for story in stories("test")}


def test_embedded_solutions_are_right():
    for story in stories("test"):
        for a, sign, b, result in re.findall(r"(\d+) ([-+x]) (\d+) = (\d+)", story.solution):
            assert {"+": int(a) + int(b), "-": int(a) - int(b), "x": int(a) * int(b)}[sign] == int(result)
        assert story.answer == int(result)
