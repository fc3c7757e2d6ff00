"""A byte-level BPE tokenizer and its chat templates, to and from a GGUF's metadata."""

import json
from typing import Annotated, Any, Literal, get_args

import gguf
from gguf import TokenType
from pydantic import BaseModel, Field, NonNegativeInt, StringConstraints
from tokenizers import Tokenizer, processors
from transformers import PreTrainedTokenizerFast

from bitmtp.errors import BitMTPError
from bitmtp.models.chat import THINKING_KEY, Chat
from bitmtp.schema import Schema

TEMPLATE_KEY = "tokenizer.chat_template"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}


def _words(digits: str) -> list[dict[str, Any]]:
    split = {"type": "Split", "pattern": {"Regex": _WORDS % digits}, "behavior": "Isolated", "invert": False}
    return [split, _BYTES | {"use_regex": False}]


# llama.cpp implements pre-tokenisers by name; tokenizer.json describes them by their steps.
PRE_TOKENIZERS = {
    "gpt-2": [_BYTES],
    "smollm": [{"type": "Digits", "individual_digits": True}, _BYTES],
    "qwen2": _words(r"\p{N}"),
    "llama-bpe": _words(r"\p{N}{1,3}"),
}
# llama.cpp also stops at these. Bonsai's files and BitNet's each state only one of their two.
END_TOKENS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")
# Microsoft's GGUF holds a template that the released model was not trained with. It is known by this word.
OUTDATED_BITNET = "BITNETAssistant"
BITNET_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}Assistant: {% endif %}"
)
Role = Literal["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"]


class TokenizerRecord(Schema):
    """What GGUF's own keys do not say of a tokenizer. Our exports store it; for other files it follows from a name."""

    outline: dict[str, Any]  # tokenizer.json, without its vocabulary and merges
    roles: dict[Role, str]
    thinking: bool | None = None


class Vocabulary(BaseModel):
    """The keys under `tokenizer.ggml`, and the templates."""

    model: Literal["gpt2"]
    pre: str | None = None
    tokens: list[str]
    token_type: list[int]
    merges: list[str]
    add_bos_token: bool | None = None
    bos: NonNegativeInt | None = Field(None, alias="bos_token_id")
    eos: NonNegativeInt | None = Field(None, alias="eos_token_id")
    eot: NonNegativeInt | None = Field(None, alias="eot_token_id")
    eom: NonNegativeInt | None = Field(None, alias="eom_token_id")
    pad: NonNegativeInt | None = Field(None, alias="padding_token_id")
    unk: NonNegativeInt | None = Field(None, alias="unknown_token_id")
    templates: dict[Annotated[str, StringConstraints(pattern=r"^\w+$")], str]  # a name becomes a file's when saved

    @classmethod
    def read(cls, metadata: dict[str, Any], family: str) -> "Vocabulary":
        stated = under("tokenizer.ggml", metadata)
        if stated.get("model") != "gpt2":
            raise ValueError(f"tokenizer.ggml.model={stated.get('model')!r} is not implemented (supported: gpt2)")
        templates = {"default": metadata[TEMPLATE_KEY]} if TEMPLATE_KEY in metadata else {}
        templates |= under(TEMPLATE_KEY, metadata)
        if family == "bitnet":  # Microsoft's file does not name its pre-tokeniser
            stated.setdefault("pre", "llama-bpe")
            if OUTDATED_BITNET in str(templates.get("default")):
                templates["default"] = BITNET_TEMPLATE
        self = cls.model_validate(stated | {"templates": templates})
        if self.pre not in PRE_TOKENIZERS:
            choices = ", ".join(PRE_TOKENIZERS)
            raise ValueError(f"tokenizer.ggml.pre={self.pre!r} is not implemented (supported: {choices})")
        ids = (self.bos, self.eos, self.eot, self.eom, self.pad, self.unk)
        if len(self.token_type) != len(self.tokens) or max(id_ or 0 for id_ in ids) >= len(self.tokens):
            raise ValueError("its token types or special ids do not match its vocabulary")
        return self

    def stated_ends(self) -> list[int]:
        return [id_ for id_ in (self.eos, self.eot, self.eom) if id_ is not None]

    def ends(self) -> list[int]:
        named = [self.tokens.index(token) for token in END_TOKENS if token in self.tokens]
        return list(dict.fromkeys(self.stated_ends() + named))

    def tokenizer(self, record: TokenizerRecord | None) -> PreTrainedTokenizerFast:
        size = len(self.tokens)
        while self.token_type[size - 1] == TokenType.UNUSED:  # they only pad the vocabulary to the embedding's rows
            size -= 1
        ids = dict(zip(self.tokens, range(size), strict=False))
        if len(ids) < size:
            raise ValueError("its vocabulary holds a token twice")
        if stray := [merge for merge in self.merges if merge.replace(" ", "", 1) not in ids]:  # Rust would panic
            raise ValueError(f"the merge {stray[0]!r} gives no token")
        record = record or self._record()
        model = record.outline["model"] | {"vocab": ids, "merges": self.merges}
        return PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer.from_str(json.dumps(record.outline | {"model": model})),
            chat_template=self.templates if self.templates.keys() - {"default"} else self.templates.get("default"),
            **record.roles,
            **({} if record.thinking is None else {THINKING_KEY: record.thinking}),
        )

    def _record(self) -> TokenizerRecord:
        """As the original tokenizer of each name has it. llama.cpp itself leaves out Qwen's normalisation."""
        assert self.pre
        adds_bos = self.pre == "llama-bpe" if self.add_bos_token is None else self.add_bos_token
        opening = [self.bos] if adds_bos and self.bos is not None else []
        added = {
            id_: kind != TokenType.USER_DEFINED
            for id_, kind in enumerate(self.token_type)
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
        } | dict.fromkeys(opening + self.ends(), True)
        matching = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        outline = {
            "model": {"type": "BPE", "ignore_merges": self.pre == "llama-bpe"},
            "added_tokens": [
                {"id": id_, "content": self.tokens[id_], "special": special, **matching}
                for id_, special in sorted(added.items())
            ],
            "normalizer": {"type": "NFC"} if self.pre == "qwen2" else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": PRE_TOKENIZERS[self.pre]},
            "post_processor": self._opening_with(*opening) if opening else _BYTES,
            "decoder": _BYTES,
        }
        # Transformers makes a token special if it has a role, which would change how text is split.
        ids = {f"{role}_token": getattr(self, role) for role in ("bos", "eos", "pad", "unk")}
        roles = {role: self.tokens[id_] for role, id_ in ids.items() if id_ in added}
        return TokenizerRecord.model_validate({"outline": outline, "roles": roles})

    def _opening_with(self, bos: int) -> dict[str, Any]:
        token = {"id": "bos", "ids": [bos], "tokens": [self.tokens[bos]]}
        return json.loads(processors.TemplateProcessing("bos $A", "bos $A bos:1 $B:1", [token]).__getstate__())


def under(prefix: str, metadata: dict[str, Any]) -> dict[str, Any]:
    """The keys below `prefix`, without it."""
    return {key.removeprefix(f"{prefix}."): value for key, value in metadata.items() if key.startswith(f"{prefix}.")}


def write_tokenizer(
    writer: gguf.GGUFWriter, chat: Chat, vocabulary: int, generation: dict[str, Any]
) -> TokenizerRecord:
    """Returns what it could not write."""
    outline = json.loads(chat.backend.to_str())
    splitting = outline["pre_tokenizer"] or {"type": None}
    names = {_steps(steps): name for name, steps in PRE_TOKENIZERS.items()}
    name = names.get(_steps(splitting.get("pretokenizers", [splitting])))
    if outline["model"]["type"] != "BPE" or not name:
        raise BitMTPError("GGUF export knows the GPT-2, SmolLM, Qwen and Llama 3 tokenizers, and this is none of them")
    tokens = [chat.backend.id_to_token(id_) for id_ in range(vocabulary)]
    kinds = [TokenType.UNUSED if token is None else TokenType.NORMAL for token in tokens]
    for added in outline["added_tokens"]:
        if added["id"] < vocabulary:
            kinds[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_list([f"[PAD{id_}]" if token is None else token for id_, token in enumerate(tokens)])
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in outline["model"].pop("merges")])
    del outline["model"]["vocab"]
    if isinstance(templates := chat.tokenizer.chat_template, dict):
        templates = [{"name": name, "template": template} for name, template in templates.items()]
    if templates:
        writer.add_chat_template(templates)
    _write_special_tokens(writer, chat, generation)
    roles = {role: token for role, token in chat.tokenizer.special_tokens_map.items() if role in get_args(Role)}
    return TokenizerRecord(outline=outline, roles=roles, thinking=chat.thinking)


def _steps(steps: list[dict[str, Any]]) -> tuple[str, ...]:
    return tuple(step.get("pattern", {}).get("Regex", step["type"]) for step in steps)


def _write_special_tokens(writer: gguf.GGUFWriter, chat: Chat, generation: dict[str, Any]) -> None:
    """A template's `bos_token` and `eos_token` are the tokenizer's, so its ids come before those of the configs."""
    ids = {}
    for role in ("bos", "eos", "pad", "unk", "sep", "mask"):
        stated = getattr(chat.tokenizer, f"{role}_token_id"), generation.get(f"{role}_token_id")
        ids[role] = next((id_ for id_ in stated if isinstance(id_, int) and id_ >= 0), None)
    # llama.cpp stops at three ids. Left out, BOS would default to GPT-2's, whatever token that is here.
    ends = [id_ for id_ in dict.fromkeys([ids["eos"], *chat.eos_ids]) if id_ is not None]
    ids |= zip(("eos", "eot", "eom"), ends, strict=False)
    if ids["bos"] is None:
        ids["bos"] = ids["eos"]
    for role, id_ in ids.items():
        if id_ is not None:
            getattr(writer, f"add_{role}_token_id")(id_)
    writer.add_add_bos_token(bool(chat.opening))
