"""What a training row sees: within its example, what the engine's rows see."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from transformers import AttentionInterface

from bitmtp.data.packing import TILE, Sequences
from bitmtp.kernels.reference import visible

ATTENTION = "bitmtp"
# Lengths vary, so the compiler cannot tell that they are whole tiles, nor that they are never short.
KERNEL_OPTIONS: Any = {"IS_DIVISIBLE": True, "FORCE_USE_FLEX_ATTENTION": True}
# For heads of 128 on Hopper. Many tiles are seen only in part, which favours smaller steps than PyTorch's.
HOPPER_OPTIONS = KERNEL_OPTIONS | {
    "fwd_BLOCK_M": 64, "fwd_BLOCK_N": 64, "fwd_num_stages": 3, "fwd_num_warps": 4,
    "bwd_BLOCK_M1": 32, "bwd_BLOCK_N1": 64, "bwd_BLOCK_M2": 64, "bwd_BLOCK_N2": 32, "bwd_num_stages": 3,
    "bwd_num_warps": 4,
}  # fmt: skip


def dense_mask(rows: Sequences) -> Tensor:
    """[sequences, 1, rows, rows]."""
    index = torch.arange(rows.tokens.shape[1], device=rows.tokens.device)
    fields = (field[..., None] for field in (rows.starts, rows.positions, rows.parents))
    return _sees(index[:, None], index, *fields)[:, None]


def block_mask(rows: Sequences) -> BlockMask:
    """The same for one sequence, as the tiles of keys that each tile of rows sees in part and in full."""
    starts, positions, parents = (field[0].clone() for field in (rows.starts, rows.positions, rows.parents))
    index = torch.arange(len(starts), dtype=torch.int32, device=starts.device)
    first_keys, last_keys = index[::TILE], index[TILE - 1 :: TILE]

    def touches(first: Tensor, last: Tensor) -> Tensor:
        return ((first[:, None] <= last_keys) & (last[:, None] >= first_keys)).unflatten(0, (-1, TILE)).any(1)

    prefix_ends, block_starts = starts + parents, index - (positions - parents - 1).clamp(min=0)
    latest_start, earliest_end = starts.view(-1, TILE).amax(1), prefix_ends.view(-1, TILE).amin(1)
    full = (latest_start[:, None] <= first_keys) & (earliest_end[:, None] >= last_keys)
    in_part = (touches(starts, prefix_ends) | touches(block_starts, index)) & ~full

    def sees(sequence: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        return _sees(row, key, starts[row], positions[row], parents[row])

    return BlockMask.from_kv_blocks(*_listed(in_part), *_listed(full), BLOCK_SIZE=TILE, mask_mod=sees)


def _sees(row: Tensor, key: Tensor, start: Tensor, position: Tensor, parent: Tensor) -> Tensor:
    return (key >= start) & visible(key - start, row - start, position, parent)


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    tiles = tiles[None, None].int()
    return tiles.sum(-1, dtype=torch.int32), tiles.argsort(dim=-1, descending=True, stable=True).int()


@torch.compiler.assume_constant_result
def _on_hopper() -> bool:
    return torch.cuda.get_device_capability()[0] == 9


def _attend(
    module: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | BlockMask, **_: Any
) -> tuple[Tensor, None]:
    mixed: Any
    if isinstance(mask, BlockMask):
        options = HOPPER_OPTIONS if queries.shape[-1] == 128 and _on_hopper() else KERNEL_OPTIONS
        mixed = flex_attention(queries, keys, values, block_mask=mask, enable_gqa=True, kernel_options=options)
    else:  # the fused kernels take a mask or grouped heads, not both
        keys, values = (x.repeat_interleave(queries.shape[1] // x.shape[1], 1) for x in (keys, values))
        mixed = F.scaled_dot_product_attention(queries, keys, values, mask)
    return mixed.transpose(1, 2), None


AttentionInterface.register(ATTENTION, _attend)
