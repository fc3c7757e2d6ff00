"""The operations of `kernels.reference` as Triton kernels.

A row's bits do not depend on the width of its pass: matmuls split their inputs and attention splits its
keys at places fixed by the model alone, partial results are added in order, and nothing is atomic.
"""

from bitmtp.kernels.triton.attention import attend, rotate
from bitmtp.kernels.triton.matmul import linear
from bitmtp.kernels.triton.portable import for_each_sequence
from bitmtp.kernels.triton.rowwise import add_residual, gate
from bitmtp.kernels.triton.sampling import perturb
from bitmtp.kernels.triton.vocabulary import embed, top_tokens

__all__ = ["add_residual", "attend", "embed", "for_each_sequence", "gate", "linear", "perturb", "rotate", "top_tokens"]
