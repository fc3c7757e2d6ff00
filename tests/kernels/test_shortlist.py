"""Finding the top token of a dense head from its int8 copy."""

import pytest
import torch

from bitmtp import Engine
from bitmtp.engine import transformer
from bitmtp.kernels.operands import Activations
from bitmtp.quant.activations import to_int8
from bitmtp.quant.shortlist import Shortlist
from tests.helpers import DEVICE, DEVICES, HALF, ON_GPU, relative_error

pytestmark = pytest.mark.usefixtures("tensor_core_sums")


@pytest.mark.parametrize("kernels", ["reference", "numba", "triton"])
def test_the_top_token_is_exact_where_the_shortlist_alone_errs(kernels):
    ops = pytest.importorskip(f"bitmtp.kernels.{kernels}")
    device, dtype = (DEVICE, HALF) if kernels == "triton" else ("cpu", torch.float32)
    vocabulary, size = (128256, 2560) if device == "cuda" else (2500, 200)
    head, x = torch.randn(vocabulary, size), torch.randn(40 if ON_GPU else 12, size)
    head[::97] = head[0] + 0.004 * torch.randn_like(head[::97])  # near twins, which the shortlist cannot tell apart
    x[:10] += head[0] / 2
    x[-1] = 0  # every token ties
    head, x = head.to(device, dtype), x.to(device, dtype)
    shortlist, exact = Shortlist.of(head), x.double() @ head.double().T

    def refined(x):
        logits = ops.linear(Activations(x, None), shortlist, False).sum(0)
        rough, leaders = logits.clone(), ops.top_tokens(logits, 1)[0][0]
        ops.refine(logits, leaders, Activations(x, None), head, shortlist.errors)
        return rough, logits

    rough, logits = refined(x)
    assert ((rough - exact).abs() <= x.double().norm(dim=1, keepdim=True) * shortlist.errors).all()
    assert not torch.equal(rough.argmax(1), exact.argmax(1))
    assert torch.equal(logits.argmax(1), exact.argmax(1))
    assert relative_error(logits.amax(1), exact.amax(1)) < 1e-6
    assert (logits != rough).float().mean() < 0.02
    assert torch.equal(refined(x[3:4].clone())[1], logits[3:4])


@pytest.mark.parametrize("kernels", ["reference", "numba", "triton"])
def test_a_drafter_multiplies_int8_inputs_by_the_int8_head(kernels):
    ops, device = pytest.importorskip(f"bitmtp.kernels.{kernels}"), DEVICE if kernels == "triton" else "cpu"
    shortlist = Shortlist.of(torch.randn(333, 576, device=device))
    x = Activations(*to_int8(torch.randn(12, 576).to(device)))
    expected = (x.values * x.scales).double() @ (shortlist.codes * shortlist.scales[:, None]).double().T
    assert relative_error(ops.linear(x, shortlist, False).sum(0), expected) < 1e-6


@pytest.mark.parametrize("device", DEVICES)
def test_a_shortlist_changes_no_token_of_a_real_model(smollm2, device, monkeypatch):
    plain = Engine.from_pretrained(smollm2, device)
    monkeypatch.setattr(transformer, "SHORTLIST_FROM", 0)
    shortlisted = Engine.from_pretrained(smollm2, device)
    assert shortlisted.transformer.shortlist and not plain.transformer.shortlist
    for options in ({}, {"temperature": 1.0, "top_k": 40, "seed": 1}):
        first, second = (engine.generate("Once upon a time", None, 40, **options) for engine in (plain, shortlisted))
        assert first.token_ids == second.token_ids
