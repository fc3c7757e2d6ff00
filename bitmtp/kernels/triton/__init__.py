"""The operations of `kernels.reference` as Triton kernels.

A row's bits do not depend on the width of its pass: matmuls split their inputs and attention splits its
keys at places fixed by the model alone, partial results are added in order, and nothing is atomic.
"""

from bitmtp.kernels.triton.attention import attend, rotate
from bitmtp.kernels.triton.matmul import linear
from bitmtp.kernels.triton.rowwise import add_residual, gate
from bitmtp.kernels.triton.vocabulary import embed, top_token

__all__ = ["add_residual", "attend", "embed", "gate", "linear", "rotate", "top_token"]
