"""How a matmul is cut among programs, from its shape and the card's size alone."""

from typing import NamedTuple

from triton import cdiv, next_power_of_2

from bitmtp.kernels.triton.launch import card

NARROW = 64  # outputs: what one tensor-core instruction takes
MOST_PARTS = 8
SHORTEST_SPAN = 4
LONGEST_PRELOAD = 20  # groups; each takes ten registers a thread
MOST_PRELOADED_INPUTS = 1 << 16  # bytes of shared memory
WIDE_FROM, WIDE_TO, WIDE_ROWS = 0.7, 1.0, 16
PER_SM = 2
HEAD_PRELOAD = True


class Tiles(NamedTuple):
    """A program multiplies `outputs` by `rows`, over `span` steps of the inputs. `parts` programs cover those."""

    outputs: int
    rows: int
    span: int
    parts: int
    preload: bool = False  # whether it holds all its weights in registers, or streams them


def split_inputs(outputs: int, steps: int) -> tuple[int, int]:
    """The span and parts that give each multiprocessor about two programs. A row's bits depend on these."""
    wanted = PER_SM * card().multiprocessors // cdiv(outputs, NARROW)
    if wanted:
        wanted = max(wanted, cdiv(steps, LONGEST_PRELOAD))
    span = cdiv(steps, max(min(wanted, MOST_PARTS, steps // SHORTEST_SPAN), 1))
    return span, cdiv(steps, span)


def float_tiles(rows: int, outputs: int, steps: int, whole: bool, prefill: bool) -> Tiles:
    """Float products are reproducible only in one tile shape."""
    return Tiles(NARROW, 64 if prefill else min(max(next_power_of_2(rows), 16), 64), *((steps, 1) if whole else split_inputs(outputs, steps)))


def integer_tiles(rows: int, outputs: int, groups: int, group_size: int, whole: bool, prefill: bool) -> Tiles:
    """Integer products are exact, so all but the split may follow the rows."""
    span, parts = (groups, 1) if whole else split_inputs(outputs, groups)
    if prefill:
        return Tiles(NARROW, 64, span, parts)
    tile_rows = min(max(next_power_of_2(rows), 8), 64)
    # Programs land unevenly, so one wide program a multiprocessor beats two narrow ones.
    filled = cdiv(outputs, 2 * NARROW) * parts * cdiv(rows, tile_rows) / card().multiprocessors
    wide = tile_rows >= WIDE_ROWS and WIDE_FROM <= filled <= WIDE_TO
    preload = span <= LONGEST_PRELOAD and span * group_size * tile_rows <= MOST_PRELOADED_INPUTS and rows <= 64
    preload &= HEAD_PRELOAD or filled < 4
    return Tiles(2 * NARROW if wide else NARROW, tile_rows, span, parts, preload)
