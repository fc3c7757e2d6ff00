"""The CPU back end: `kernels.reference`, with compiled loops for the operations that a step spends its time in.

The same instructions compute each row, whatever lies beside it, so its bits do not depend on the width.
"""

from bitmtp.kernels.numba.attention import attend
from bitmtp.kernels.numba.matmul import gate, linear, prepare
from bitmtp.kernels.numba.rowwise import add_residual, rotate, store_kv
from bitmtp.kernels.numba.softmax import top_tokens
from bitmtp.kernels.reference import (
    SEGMENT,
    commit,
    compile_ahead,
    embed,
    find_copies,
    for_each_sequence,
    norm_concat,
    perturb,
    raise_hints,
    refine,
    rescore_candidates,
)

__all__ = [
    "SEGMENT", "add_residual", "attend", "commit", "compile_ahead", "embed", "find_copies", "for_each_sequence", "gate",
    "linear", "norm_concat", "perturb", "prepare", "raise_hints", "refine", "rescore_candidates", "rotate", "store_kv",
    "top_tokens",
]  # fmt: skip
