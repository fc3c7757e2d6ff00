"""What every command that decodes is given: see configs/engine.yaml."""

from typing import Any, Literal

from pydantic import PositiveFloat

from bitmtp.engine.runtime import Runtime
from bitmtp.engine.sampling import Sampling
from bitmtp.models.settings import ModelSettings

DType = Literal["bfloat16", "float32"]  # squared ReLU overflows float16


class EngineSettings(Sampling):
    model: ModelSettings
    device: str | None
    dtype: DType | None
    cache_gb: PositiveFloat | None
    runtime: Runtime

    @property
    def engine_options(self) -> dict[str, Any]:
        return {"device": self.device, "dtype": self.dtype, "runtime": self.runtime, "cache_gb": self.cache_gb}

    @property
    def sampling(self) -> Sampling:
        return Sampling(temperature=self.temperature, top_k=self.top_k, top_p=self.top_p)
