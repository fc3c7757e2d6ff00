"""Cards and shapes that the kernels were not tuned on."""

import os
import subprocess
import sys
from unittest.mock import MagicMock, patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import ROOT

tiles = pytest.importorskip("bitmtp.kernels.triton.tiles")
launch = pytest.importorskip("bitmtp.kernels.triton.launch")


@pytest.mark.parametrize(
    ("arguments", "generation"),
    [
        ("rtx3090 --tree model=bonsai-1.7b", 86),
        ("rtx3090 model=bitnet-2b dtype=float32 model.int8_activations=false", 86),
        ("orin-nx model=bitnet-2b", 87),
        ("rtx4090 model=bonsai-4b", 89),
    ],
)
def test_kernels_compile_within_the_shared_memory_of_older_cards(arguments, generation):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TRITON_")}
    command = [sys.executable, ROOT / "scripts/compile_kernels.py", *arguments.split()]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"kernels for sm_{generation}" in done.stdout


@given(st.integers(4, 200), st.integers(1, 4096), st.integers(64, 300_000), st.integers(1, 250), st.booleans())
def test_any_shape_on_any_card_gets_sound_tiles(multiprocessors, rows, outputs, steps, gated):
    with patch.object(tiles, "card", return_value=launch.Card(multiprocessors, 0, False)):
        narrowest, chosen = (tiles.ternary_tiles(n, outputs, steps, 1, gated, False) for n in (1, rows))
    assert (chosen.fold or chosen.span) == narrowest.span  # the same sums
    assert chosen.span * (chosen.split_k - 1) < steps <= chosen.span * chosen.split_k
    assert chosen.split_k == 1 or not gated
    assert not chosen.preload or chosen.span * 128 * chosen.rows <= 99 * 1024  # its inputs, in shared memory


def test_every_kernel_is_launched_with_floating_point_fusion():
    kernel = MagicMock()
    launch.launch(kernel, (1,))
    assert kernel[1,].call_args.kwargs["enable_fp_fusion"] is True
    sources = {path.name: path.read_text() for path in (ROOT / "bitmtp/kernels/triton").glob("*.py")}
    assert [name for name, source in sources.items() if "kernel[" in source] == ["launch.py"]
