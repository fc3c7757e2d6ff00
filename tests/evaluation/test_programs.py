import pytest

from bitmtp.evaluation.programs import extract_program

F = "def f(x):\n    return x"


@pytest.mark.parametrize(
    ("reply", "program"),
    [
        (F, F),
        (f"```python\n{F}", F),  # cut off by the cap
        (f"Run:\n```sh\npip install x\n```\nThen:\n```py\n{F}\n```\nOr:\n```\ndef f(x): pass\n```", F),
        (f"1. Code:\n   ```python\n   {F.replace(chr(10), chr(10) + '   ')}\n   ```", F),
        (f"```\nassert f(1)\n{F}\nx = f(2)\nn = int(input())\nprint(x)\nif __name__ == '__main__':\n    f(3)\n```", F),
        (f"```\nimport re\n```\n```\n{F}\n```", f"import re\n{F}"),
        ("```\nA = 1\nB = A\nC = 3\ndef f():\n    return B\n```", "A = 1\nB = A\n\ndef f():\n    return B"),
        (f"```\ndef helper(x):\n    x.sort()\n{F}\n```", f"def helper(x):\n    x.sort()\n\n{F}"),
        ("No code here.", ""),
        ("(" * 10_000, ""),
        ("def f():\n    return " + "1 + " * 600 + "\0", ""),
    ],
)
def test_the_program_is_the_definitions_and_what_they_need(reply, program):
    assert extract_program(reply, "f").replace("\n\n", "\n") == program.replace("\n\n", "\n")
