"""Reading the number that a reply gives as its answer."""

import re
from decimal import Decimal

THOUSANDS_SEPARATOR = re.compile(r"(?<=\d)(?:,\\!|\{,\}|\\,|,)(?=\d{3}(?!\d))")
NUMBER = r"((?<![\w)])-)?\\?\$?(\d++(?:\.\d+)?+|(?<![\w.])\.\d++)"
MARKUP = r"(?:[\s:*${(]|\\(?:[$(\[]|text\w*|math\w*)){0,12}?"
# Skips a number followed by an operator, which only begins a calculation, and headings such as `#### 1. Eggs`.
ANNOUNCED = re.compile(rf"(?:\\boxed|####(?! \d\. )|answer is|final answer){MARKUP}{NUMBER}(?! ?[-+*/x=] ?\$?\d)", re.I)


def last_number(reply: str) -> Decimal | None:
    return _last(re.compile(NUMBER), reply)


def announced_number(reply: str) -> Decimal | None:
    """The last number that is boxed, or that follows `####` or "the answer is"."""
    return _last(ANNOUNCED, reply)


def _last(pattern: re.Pattern[str], reply: str) -> Decimal | None:
    found = pattern.findall(THOUSANDS_SEPARATOR.sub("", reply).replace("\N{MINUS SIGN}", "-"))
    return Decimal("".join(found[-1])) if found else None
