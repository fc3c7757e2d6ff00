"""The `data` config group: see configs/data/default.yaml."""

from typing import Annotated, Self

from pydantic import Field, PositiveInt, model_validator

from bitmtp.schema import Schema

EMBEDDED = "embedded"
AUTO = "auto"  # holds out a small fraction, if there is enough data
MAX_SPLITS = 16


class Columns(Schema):
    """The user's own column names."""

    messages: str | None = None
    prompt: str | None = None
    reply: str | None = None
    text: str | None = None
    system: str | None = None
    ignore: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        if bool(self.prompt) != bool(self.reply) or sum(map(bool, [self.messages, self.prompt, self.text])) > 1:
            raise ValueError("data.columns takes either messages, or both prompt and reply, or text")
        return self


class Corpus(Schema):
    """One file or Hub data set."""

    path: str
    name: str | None
    split: str
    columns: Columns
    limit: PositiveInt | None
    revision: str | None = None

    def __str__(self) -> str:
        return f"{self.path} ({self.name})" if self.name else self.path


class DataSettings(Schema):
    path: str | Annotated[list[str | dict[str, object]], Field(min_length=1)] | None
    name: str | None
    split: str
    columns: Columns
    limit: PositiveInt | None
    revision: str | None
    max_length: PositiveInt
    max_splits: PositiveInt | None = MAX_SPLITS
    validation: float | str | dict[str, object] | None

    @model_validator(mode="after")
    def _share_is_a_fraction(self) -> Self:
        if isinstance(self.validation, float) and not 0 < self.validation < 1:
            raise ValueError(f"data.validation takes a share between 0 and 1, a file or null, not {self.validation:g}")
        return self

    def corpora(self) -> list[Corpus]:
        return [self._corpus(entry) for entry in (self.path if isinstance(self.path, list) else [self.path])]

    def validation_corpus(self) -> Corpus | None:
        """The separate validation data. None if validation uses part of the training data, or is off."""
        if isinstance(self.validation, str | dict) and self.validation != AUTO:
            return self._corpus(self.validation, limit=None)
        return None

    def _corpus(self, entry: str | dict[str, object] | None, **defaults: object) -> Corpus:
        """An entry of `path` inherits the settings that it does not give from the `data` group."""
        shared = self.model_dump(include=set(Corpus.model_fields)) | defaults
        return Corpus.model_validate(shared | (entry if isinstance(entry, dict) else {"path": entry}))
