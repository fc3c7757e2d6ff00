"""How a matmul is cut among programs, from its shape and the card's size. The limits come from whole passes."""

from math import ceil
from typing import Any, NamedTuple

from triton import cdiv, next_power_of_2

from bitmtp.kernels.triton.launch import card

NARROW, WIDE, MAX_TILE_ROWS = 64, 128, 64  # outputs and rows in a tile
MAX_SPLIT_K, MIN_SPAN, MIN_DENSE_SPAN = 8, 4, 2
FOLD_FROM = 0.5  # programs for each multiprocessor; fewer if they have under 12 steps
AMPLE_SHARED_MEMORY, MAX_PREFETCHED_BYTES = 200 << 10, 8 << 20
DENSE_STEP_BYTES = 256
DENSE_PRELOAD_SHARE = 0.55  # the most of a multiprocessor's shared memory that one program may hold
# What a multiprocessor's registers hold: steps in a program, and steps x rows over its narrow programs.
MAX_PRELOAD_SPAN, MAX_PRELOADED = 20, 1280
REGISTERS_FOR_THREE = 160  # a thread's, if three narrow programs and a small kernel are to share a multiprocessor


class Tiles(NamedTuple):
    """A program multiplies `outputs` by `rows`, over `span` steps of the inputs. `split_k` such programs share K.

    Split-K decides a row's bits, so it depends on the matrix alone. Where the rows fill the card without it, one
    program takes all steps, and adds up the same parts of `fold` steps each.
    """

    outputs: int
    rows: int
    span: int
    split_k: int
    fold: int = 0
    warps: int = 4
    stages: int = 3
    preload: bool = False  # whether it loads all its weights before its inputs are ready, or streams them
    prefetch: bool = False  # whether it asks the L2 cache for the weights that it will stream

    def load(self, rows: int, outputs: int) -> float:
        """Programs for each multiprocessor."""
        return cdiv(outputs, self.outputs) * self.split_k * cdiv(rows, self.rows) / card().multiprocessors


def ternary_tiles(rows: int, outputs: int, steps: int, input_bytes: int, gated: bool, prefill: bool) -> Tiles:
    """A step is one group of the matrix."""
    tiles = _narrow_tiles(rows, outputs, steps, MIN_SPAN, 8 if input_bytes == 1 else 16, gated, prefill)
    if input_bytes > 1:  # three stages of float32 would not fit an older card
        return tiles._replace(stages=2 if input_bytes == 4 and card().shared_memory < 128 << 10 else 3)
    if prefill or rows > MAX_TILE_ROWS:
        if tiles.split_k == 1 and tiles.load(rows, outputs) <= 1:
            return tiles._replace(rows=MAX_TILE_ROWS // 2)
        return _larger_if_many(tiles, tiles._replace(rows=WIDE), rows, outputs, least_load=3.5)
    most_preloaded = max(ceil(tiles.load(rows, outputs)), 2) * tiles.span * tiles.rows
    # One wide program reads the inputs once where two narrow ones would each read them.
    wide = tiles._replace(outputs=WIDE, warps=8)
    tiles = wide if tiles.rows >= 16 and 0.7 <= wide.load(rows, outputs) <= 1 else tiles
    return tiles._replace(preload=tiles.span <= MAX_PRELOAD_SPAN and most_preloaded <= MAX_PRELOADED)


def dense_tiles(rows: int, outputs: int, steps: int, input_bytes: int, gated: bool, prefill: bool) -> Tiles:
    """A step is DENSE_STEP_BYTES of each row. A small matrix is preloaded into shared memory, or else prefetched."""
    tiles = _narrow_tiles(rows, outputs, steps, MIN_DENSE_SPAN, 16, gated, prefill)
    is_small = outputs * steps * DENSE_STEP_BYTES <= MAX_PREFETCHED_BYTES
    if input_bytes < 4 and (prefill or rows > MAX_TILE_ROWS):
        if tiles.split_k == 1 and tiles.load(rows, outputs) <= 0.5 and card().shared_memory >= AMPLE_SHARED_MEMORY:
            return tiles._replace(rows=MAX_TILE_ROWS // 2, stages=5, prefetch=is_small)
        tiles = _larger_if_many(tiles, tiles._replace(outputs=WIDE, rows=WIDE, warps=8), rows, outputs, least_load=0.7)
    if tiles.rows >= MAX_TILE_ROWS:
        return tiles._replace(prefetch=is_small)
    fits = tiles.span * (NARROW + tiles.rows) * DENSE_STEP_BYTES <= DENSE_PRELOAD_SHARE * card().shared_memory
    return tiles._replace(preload=fits and tiles.load(rows, outputs) <= 2)


def ternary_options(tiles: Tiles, rows: int, outputs: int, inputs: int) -> dict[str, Any]:
    """How the programs of a ternary matmul share the card's registers and memory."""
    options: dict[str, Any] = {"pdl": tiles.preload, "CLAIM": 0}
    if tiles.preload and tiles.outputs == NARROW and tiles.rows <= 16 and tiles.span >= 15:
        options["maxnreg"] = REGISTERS_FOR_THREE
    # `down_proj` starts while `gate_up` fills most SMs. It claims half the shared memory, so that its programs spread.
    if tiles.preload and tiles.load(rows, outputs) <= 1 and inputs > 2 * outputs and card().dependent_launch:
        options["CLAIM"] = card().shared_memory // 2
    return options


def _narrow_tiles(
    rows: int, outputs: int, steps: int, shortest_span: int, fewest_rows: int, gated: bool, prefill: bool
) -> Tiles:
    """Gating needs whole sums, and prefill has rows enough, so neither uses split-K."""
    tile_rows = MAX_TILE_ROWS if prefill else min(max(next_power_of_2(rows), fewest_rows), MAX_TILE_ROWS)
    whole = Tiles(NARROW, tile_rows, steps, 1)
    span = steps if gated or prefill else _span(outputs, steps, shortest_span)
    if span < steps and rows > MAX_TILE_ROWS and whole.load(rows, outputs) >= FOLD_FROM * min(steps / 12, 1):
        return whole._replace(fold=span)
    return whole._replace(span=span, split_k=cdiv(steps, span))


def _larger_if_many(tiles: Tiles, larger: Tiles, rows: int, outputs: int, least_load: float) -> Tiles:
    """Larger tiles read less, but leave no registers for folding, and must still fill the card with few idle rows."""
    fit = tiles.split_k == 1 and not tiles.fold and card().shared_memory >= AMPLE_SHARED_MEMORY
    return larger if fit and -rows % larger.rows <= rows // 8 and larger.load(rows, outputs) >= least_load else tiles


def _span(outputs: int, steps: int, shortest: int) -> int:
    """Short enough to give each multiprocessor about two narrow programs, and to be preloaded."""
    split_k = 2 * card().multiprocessors // cdiv(outputs, NARROW)
    if split_k:  # otherwise the matrix fills the card as it is
        split_k = max(split_k, cdiv(steps, MAX_PRELOAD_SPAN))
    return cdiv(steps, max(min(split_k, MAX_SPLIT_K, steps // shortest), 1))
