import decimal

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


def fenced(code):
    return f"```python\n{code}\n```\n"


RIGHT, WRONG = "def f(x):\n    return x * 2", "def f(x):\n    return x + 2"
USES_G, G = "def f(x):\n    return g(x)", "def g(x):\n    return x * 2"
USES_TABLE = "def f(x):\n    return table[x]"
DOUBLING_REPLIES = {
    "a draft first": f"{fenced(WRONG)}No, rather:\n{fenced(RIGHT)}",
    "a signature first": fenced("def f(x):\n    ...") + fenced(RIGHT),
    "a signature last": fenced(RIGHT) + fenced("def f(x):\n    raise NotImplementedError"),
    "a repeat that the cap cut": f"{fenced(RIGHT)}```python\ndef f(x):\n    return x",
    "an example that the cap cut": f"```python\n{RIGHT}\n\nprint(f(",
    "no fence": f"Here's the code (I think):\n\n{RIGHT}\n\nIt doesn't loop.",
    "indented after prose": "Like so:\n\n    def f(x):\n        return x * 2\n\nThat is all.",
    "only the example fenced": f"{RIGHT}\n\nTry:\n{fenced('print(f(1))')}",
    "a fence within a line": f"Sure: ```python\n{RIGHT}```\nDone.",
    "all on one line": "```python def f(x): return x * 2```",
    "tildes": f"~~~python\n{RIGHT}\n~~~",
    "Windows line ends": fenced(RIGHT).replace("\n", "\r\n"),
    "tags": f"[PYTHON]\n{RIGHT}\n[/PYTHON]",
    "a fence in a string": fenced("def f(x):\n    return len('```') * x - x"),
    "a fence in the docstring": fenced('def f(x):\n    """\n    ```\n    f(1)\n    ```\n    """\n    return x * 2'),
    "a session": fenced(f"{G}\n@staticmethod\n{USES_G}\n>>> f(1)\n2\nOutput: 2\n$ python f.py"),
    "a helper later": fenced(USES_G) + "where\n" + fenced(G),
    "an import later": fenced("@cache\n" + RIGHT) + fenced("from functools import cache"),
    "another helper later": fenced(f"{G}\n{USES_G}") + fenced("def g(x, y):\n    return 0"),
    "an example's import": fenced(RIGHT) + fenced("from solution import f\nprint(f(1))"),
    "tests": fenced(f"import absent\n{RIGHT}\n@absent.mark\ndef test():\n    assert f(1) == 5\ntest()\nabsent.main()"),
    "a guarded import": fenced(f"try:\n    from absent import g\nexcept ImportError:\n    g = (2).__mul__\n{USES_G}"),
    "a star import": fenced("from operator import *\ndef f(x):\n    return mul(x, 2)"),
    "a late future import": fenced("import re") + fenced("from __future__ import annotations\n" + RIGHT),
    "a loop fills a table": fenced(f"n = 9\ntable = []\nfor i in range(n):\n    table.append(2 * i)\n{USES_TABLE}"),
    "a call fills a table": fenced(f"table = {{}}\ndef fill():\n    table[3] = 6\n{USES_TABLE}\nfill()"),
    "a call makes a table": fenced(f"def fill():\n    global table\n    table = {{3: 6}}\nfill()\n{USES_TABLE}"),
    "an item is set": fenced(f"table = [0] * 4\ntable[3] = 5\ntable[3] += 1\n{USES_TABLE}"),
    "an attribute is set": fenced("def f(x):\n    return x * f.factor\nf.factor = 2"),
    "a setting": fenced(
        "import decimal\ndecimal.getcontext().prec = 6\ndef f(x):\n    return decimal.getcontext().prec"
    ),
    "a lambda": fenced("f = lambda x: x and 2 + f(x - 1)"),
    "an alias": fenced(f"{G}\nf = g"),
    "mutual recursion": fenced(f"def g(x):\n    return x and 2 + f(x - 1)\n{USES_G}"),
    "an example shadows a built-in": fenced("def f(x):\n    return sum([x, x])\nsum = 10\nprint(f(sum))"),
    "an example shadows the function": fenced(f"{RIGHT}\nf = f(2)"),
    "an example reuses the name": fenced(f"{RIGHT}\nf = 0"),
    "a logger": fenced("import logging\nlog = logging.getLogger(__name__)\ndef f(x):\n    return log and x * 2"),
    "another program later": fenced(RIGHT) + fenced("import absent\n@absent.route\ndef home():\n    return 1"),
    "an example fails": fenced(f"{RIGHT}\nx = absent(1)\ny = f(x)\nwhile True:\n    print(f(int(input())))"),
}


@pytest.mark.parametrize("name", DOUBLING_REPLIES)
def test_a_right_program_survives_what_else_its_reply_holds(name):
    with decimal.localcontext():
        exec(extract_program(DOUBLING_REPLIES[name], "f"), scope := {})
        assert scope["f"](3) == 6


def test_a_broken_function_is_not_mended():
    assert extract_program(fenced("def f(x):\n    x = (\n    return x * 2"), "f") == ""
    assert extract_program(fenced("def f(x):\n    x ++\n    return x * 2"), "f") == ""
