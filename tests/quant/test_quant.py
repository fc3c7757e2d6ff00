import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.integrations.bitnet import ActQuant, WeightQuant

from bitmtp.quant.activations import round_to_int8
from bitmtp.quant.latents import invent_latents
from bitmtp.quant.packing import PackedMatrix
from bitmtp.quant.scheme import Quantization
from bitmtp.quant.ternary import read_grid, ternarize
from tests.helpers import relative_error


def scheme(rule, group_size=128, scale_dtype="float32"):
    return Quantization(rule=rule, group_size=group_size, scale_dtype=scale_dtype, embedding=False)


def schemes(*rules):
    dtypes = st.sampled_from(["float16", "bfloat16", "float32"])
    return st.builds(scheme, st.sampled_from(rules), st.sampled_from([64, 128]), dtypes)


@st.composite
def matrices(draw):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    matrix = torch.randn(draw(st.integers(8, 20)), 128 * draw(st.integers(1, 3)), generator=generator)
    matrix[0] *= draw(st.sampled_from([0, 1]))
    return matrix * draw(st.sampled_from([0.003, 0.05, 3.0]))


def test_activations_and_absmean_are_those_of_transformers():
    values = torch.randn(64, 256)
    values[0] = 0
    assert relative_error(round_to_int8(values), ActQuant.apply(values)) < 1e-6
    assert relative_error(ternarize(values, scheme("absmean")).dense(), WeightQuant.apply(values)) < 1e-6


def test_absmax_rounds_halves_to_zero():
    latents = torch.tensor([[2.0, -2.0, 1.0, -1.0, 1.01, -1.01, 0.0, 0.3] * 8])
    codes, scales = ternarize(latents, scheme("absmax", 64))
    assert (codes[0, :8].tolist(), scales.tolist()) == ([1, -1, 0, 0, 1, -1, 0, 0], [[2.0]])


def test_the_fitted_rule_is_closest_to_float_weights():
    weights = torch.randn(64, 256)
    errors = [relative_error(ternarize(weights, scheme(r)).dense(), weights) for r in ("fitted", "absmean", "absmax")]
    assert errors == sorted(errors)


@given(matrices(), schemes("absmax", "absmean", "fitted"))
def test_packing_and_the_stored_grid_lose_nothing(latents, scheme):
    ternary = ternarize(latents, scheme)
    packed = PackedMatrix.pack(ternary, scheme.group_size)
    assert packed.codes.nbytes * 4 == latents.numel()
    assert torch.equal(packed.unpack().dense(), ternary.dense())
    assert all(map(torch.equal, read_grid(ternary.dense(ternary.scales.dtype), scheme), ternary))
    assert read_grid(latents, scheme) is None


@given(matrices(), schemes("absmax", "absmean"), st.sampled_from([0, 0.25, 1, 4]))
def test_invented_latents_give_exactly_the_released_weights(latents, scheme, spread):
    release = ternarize(latents, scheme)
    assert all(map(torch.equal, ternarize(invent_latents(release, scheme, spread), scheme), release))


@pytest.mark.parametrize("rule", ["absmax", "absmean"])
def test_small_updates_flip_spread_latents_but_none_on_the_grid(rule):
    release = ternarize(torch.randn(256, 256) * 0.03, scheme(rule))

    def flips(spread):
        moved = invent_latents(release, scheme(rule), spread) + 2e-4 * torch.randn(256, 256)
        return (ternarize(moved, scheme(rule)).codes != release.codes).sum()

    assert flips(0) == 0 < 50 < flips(1)
