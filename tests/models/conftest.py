import pytest
import torch

from bitmtp.models.gguf import tensors as gguf_tensors
from tests.gguf_files import (
    metadata_of,
    tensors_of,
    ternary_network,
)


@pytest.fixture
def several_slabs(monkeypatch):
    monkeypatch.setattr(gguf_tensors, "SLAB_WEIGHTS", 50_000)


@pytest.fixture(scope="module")
def bonsai_gguf():
    """The metadata and tensors of a file like Ternary Bonsai's."""
    torch.manual_seed(0)
    model = ternary_network("qwen3", 128)
    return metadata_of(model), tensors_of(model, "PQ2_0")
