"""How a model is quantised. This is part of the model, and is stored with it."""

from typing import Literal, Self

from pydantic import model_validator

from bitmtp.schema import Schema

Rule = Literal["absmax", "absmean", "fitted"]
GroupSize = Literal[64, 128]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Quantization(Schema):
    rule: Rule  # how latents become codes and scales: see `ternary.RULES`
    group_size: GroupSize
    scale_dtype: Literal["float16", "bfloat16", "float32"]
    embedding: bool  # whether the embedding and the head are ternary too
    int8_activations: bool = True

    @model_validator(mode="after")
    def _embedding_is_grouped(self) -> Self:
        if self.per_tensor and self.embedding:
            raise ValueError("the absmean rule keeps the embedding dense, so embedding must be false")
        return self

    @property
    def per_tensor(self) -> bool:
        """BitNet's rule gives a matrix one scale; its groups matter only to packing."""
        return self.rule == "absmean"

    def covers(self, tensor_name: str) -> bool:
        return tensor_name.endswith("_proj.weight") or (self.embedding and tensor_name in (EMBEDDING, HEAD))
