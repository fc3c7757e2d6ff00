"""The CPU kernels against their reference."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from bitmtp.kernels import numba, reference
from bitmtp.kernels.numba import lanes, softmax
from bitmtp.kernels.operands import EXCLUDED, Activations, NormQuant, Rows
from bitmtp.quant.activations import to_int8
from bitmtp.quant.packing import PackedMatrix
from bitmtp.quant.ternary import Ternary
from tests.helpers import ROOT, assert_same_activations, chain_and_blocks, random_cache, relative_error

INT8, FLOAT = NormQuant(None, 0.0, torch.int8), NormQuant(None, 0.0, torch.float32)


@pytest.mark.parametrize(
    ("outputs", "group", "scales"), [(2113, 128, (2113, 3)), (70, 64, (70, 6)), (640, 128, (1, 1))]
)
def test_ternary_linear_at_every_width(outputs, group, scales):
    codes, x = torch.randint(-1, 2, (outputs, 384), dtype=torch.int8), Activations(*to_int8(torch.randn(13, 384)))
    codes[0], codes[1], x.values[0], x.values[1] = 1, -1, 127, -127  # the largest sums that 16 bits must hold
    weight = PackedMatrix.pack(Ternary(codes, torch.rand(scales).half()), group)
    prepared = numba.prepare(weight, INT8)
    wide = numba.linear(x, prepared, False)
    assert relative_error(wide, reference.linear(x, weight, False)) < 1e-6
    for rows in (slice(1), slice(3, 5), slice(2, 9), slice(12, 13)):
        assert torch.equal(numba.linear(Activations(x.values[rows], x.scales[rows]), prepared, False), wide[:, rows])


@pytest.mark.parametrize("features", ["+avx2", ""])
def test_processors_with_fewer_instructions_are_right_too(features, tmp_path):
    if features not in lanes.FEATURES:
        pytest.skip(f"this processor has no {features}")
    target = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    code = "from tests.kernels.test_numba import *; test_ternary_linear_at_every_width(70, 128, (70, 3))"
    code += "; test_dense_linear_at_every_width()"
    subprocess.run([sys.executable, "-c", code], env=os.environ | target, cwd=ROOT, check=True)


def test_the_kernels_leave_pytorch_its_thread_count():
    code = "from tests.kernels.test_numba import *; test_dense_linear_at_every_width()"
    code += "; assert torch.get_num_threads() == 1"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"OMP_NUM_THREADS": "1"}, cwd=ROOT, check=True)


def test_a_cached_kernel_is_not_reused_once_a_file_that_it_imports_changes(tmp_path):
    shutil.copytree(ROOT / "bitmtp", "bitmtp", ignore=shutil.ignore_patterns("__pycache__"))
    code = "from bitmtp.kernels.numba.rowwise import _to_int8, np; print(_to_int8(np.ones((1, 1), 'f4'))[0].item())"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"127\n"
    source = tmp_path / "bitmtp/quant/activations.py"
    source.write_text(source.read_text().replace("INT8_MAX = 127", "INT8_MAX = 100"))
    assert subprocess.check_output([sys.executable, "-c", code]) == b"100\n"


def test_dense_linear_at_every_width():
    weight, x = torch.randn(333, 203), torch.randn(7, 203)
    wide = numba.linear(Activations(x, None), weight, False)[0]
    assert relative_error(wide, x.double() @ weight.double().T) < 1e-6
    for row in range(7):
        assert torch.equal(numba.linear(Activations(x[row : row + 1], None), weight, False)[0, 0], wide[row])


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(16, 8, 128), (9, 3, 64), (2, 2, 16), (2, 1, 86)])
def test_attention_is_right_and_the_same_alone(heads, kv_heads, size):
    rows, queries = chain_and_blocks([0, 70], "cpu"), torch.randn(22, heads, size)
    cache = random_cache(rows, kv_heads, size)
    wide = numba.attend(queries, rows, cache, FLOAT, False).values
    assert relative_error(wide, reference.attend(queries, rows, cache, FLOAT, False).values) < 1e-6
    for row in range(5):
        alone = Rows(*(field[1:, row : row + 1] for field in rows[:4]), rows.pages[1:])
        assert torch.equal(numba.attend(queries[11 + row, None], alone, cache, FLOAT, False).values[0], wide[11 + row])


@pytest.mark.parametrize("dtype", [torch.int8, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("normed", [False, True])
def test_add_residual_is_right_and_the_same_alone(dtype, normed):
    hidden, update = torch.randn(5, 203), torch.randn(1, 5, 203)
    hidden[1] = update[0, 1] = 0  # a silent row has no largest value to divide by
    norm_quant, ours = NormQuant(torch.randn(203) if normed else None, 1e-6, dtype), hidden.clone()
    wide = numba.add_residual(ours, update, norm_quant)
    assert_same_activations(wide, reference.add_residual(hidden, update, norm_quant))
    assert torch.equal(ours, hidden) and wide.values.data_ptr() != ours.data_ptr()
    assert torch.equal(numba.add_residual(ours[3:4], None, norm_quant).values, wide.values[3:4])


@pytest.mark.parametrize("activation", ["silu", "relu2"])
def test_gate_is_right_and_the_same_alone(activation):
    weight, x = torch.randn(2 * 203, 64), Activations(torch.randn(5, 64) * torch.logspace(-3, 2, 5)[:, None], None)
    wide, expected = (ops.gate(x, weight, activation, FLOAT, False).values for ops in (numba, reference))
    assert max(map(relative_error, wide, expected)) < 1e-6
    assert torch.equal(numba.gate(x.select(slice(3, 4)), weight, activation, FLOAT, False).values, wide[3:4])


@pytest.mark.parametrize("normed", [False, True])
def test_rotate(normed):
    rows, qkv = chain_and_blocks([0, 61], "cpu"), torch.randn(1, 22, (6 + 2 * 2) * 40)
    gains, angles = torch.randn(2, 40) if normed else None, torch.randn(80, 2, 20)
    cache = random_cache(rows, 2, 40)
    ours = cache.clone()
    queries = numba.rotate(qkv, gains, 1e-6, angles, rows, ours)
    assert relative_error(queries, reference.rotate(qkv, gains, 1e-6, angles, rows, cache)) < 1e-6
    assert relative_error(ours, cache) < 1e-6


@pytest.mark.parametrize("count", [1, 2])
def test_top_tokens_take_the_first_of_equals(count):
    scores = torch.randn(4, 151669) * 3
    scores[1, [300, 301, -1]] = scores[2, -1] = 20
    scores[3, 2:] = EXCLUDED
    (tokens, confidence), expected = numba.top_tokens(scores, count), reference.top_tokens(scores, count)
    assert torch.equal(tokens, expected[0]) and tokens[:, 1].tolist() == [300, 301][:count]
    torch.testing.assert_close(confidence, expected[1], rtol=1e-6, atol=0)


def test_exp_is_within_two_units_in_the_last_place():
    inputs = np.linspace(-softmax.EXP_RANGE, softmax.EXP_RANGE, 20_001, dtype=np.float32)
    ours = np.array([softmax.exp(x) for x in inputs], np.float32)
    assert (np.abs(ours - np.exp(inputs.astype(np.float64))) <= 2 * np.spacing(ours)).all()
