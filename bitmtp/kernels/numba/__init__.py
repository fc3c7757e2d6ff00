"""The CPU back end: `kernels.reference`, with compiled loops for the operations that read weights or the cache.

The same instructions compute each row, whatever lies beside it, so its bits do not depend on the width.
"""

from bitmtp.kernels.numba.attention import attend
from bitmtp.kernels.numba.matmul import gate, linear, prepare
from bitmtp.kernels.reference import add_residual, embed, for_each_sequence, perturb, refine, rotate, top_tokens

__all__ = [
    "add_residual", "attend", "embed", "for_each_sequence", "gate", "linear", "perturb", "prepare", "refine",
    "rotate", "top_tokens",
]  # fmt: skip
