"""The `model` config group: see configs/model/base.yaml."""

from typing import Any, Literal

from bitmtp.errors import BitMTPError
from bitmtp.quant.scheme import Quantization
from bitmtp.schema import Schema

WeightsKind = Literal["auto", "latent", "float"]


class ModelSettings(Schema):
    path: str | None
    revision: str | None
    weights: WeightsKind
    int8_activations: bool | None
    thinking: bool | None = None
    shape: dict[str, Any] | None
    quantization: dict[str, Any]
    default_data: dict[str, Any] | None
    default_trainer: dict[str, Any] | None

    def require_agreement(self, scheme: Quantization | None) -> None:
        """With the quantiser that the model will run under."""
        for key, value in self.quantization.items():
            if value not in (None, getattr(scheme, key, None)):
                reason = "this model is already ternary" if scheme else "only training makes a float model ternary"
                raise BitMTPError(f"model.quantization.{key}={value} cannot apply: {reason}")
