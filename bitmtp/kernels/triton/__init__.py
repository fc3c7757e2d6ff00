"""The operations of `kernels.reference` as Triton kernels.

A row's bits do not depend on the width of its pass: matmuls split their inputs and attention splits its
keys at places fixed by the model alone, partial results are added in order, and nothing is atomic.
"""

from bitmtp.kernels.reference import prepare
from bitmtp.kernels.triton.attention import SEGMENT, attend
from bitmtp.kernels.triton.drafting import commit, find_copies, norm_concat, raise_hints, rescore_candidates
from bitmtp.kernels.triton.launch import compile_ahead
from bitmtp.kernels.triton.matmul import gate, linear
from bitmtp.kernels.triton.portable import for_each_sequence
from bitmtp.kernels.triton.rotary import rotate, store_kv
from bitmtp.kernels.triton.rowwise import add_residual
from bitmtp.kernels.triton.sampling import perturb
from bitmtp.kernels.triton.vocabulary import embed, refine, top_tokens

__all__ = [
    "SEGMENT", "add_residual", "attend", "commit", "compile_ahead", "embed", "find_copies", "for_each_sequence", "gate",
    "linear", "norm_concat", "perturb", "prepare", "raise_hints", "refine", "rescore_candidates", "rotate", "store_kv",
    "top_tokens",
]  # fmt: skip
