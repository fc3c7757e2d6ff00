"""The `data` config group: see configs/data/default.yaml."""

from pydantic import PositiveInt

from bitmtp.schema import Schema

EMBEDDED = "embedded"


class DataSettings(Schema):
    path: str | None
    name: str | None
    split: str
    max_length: PositiveInt
