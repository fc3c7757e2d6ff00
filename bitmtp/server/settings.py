"""What `bitmtp-serve` is given: see configs/serve.yaml. The key is no setting, so that nothing can store it."""

from pydantic import Field, PositiveFloat, PositiveInt

from bitmtp.engine.modes import Mode
from bitmtp.engine.settings import EngineSettings


class ServeSettings(EngineSettings):
    decode: Mode | None = None
    host: str
    port: int = Field(ge=0, le=65535)
    name: str | None
    max_new_tokens: PositiveInt
    batch_size: PositiveInt | None
    max_queue: PositiveInt
    max_body_mb: PositiveFloat
