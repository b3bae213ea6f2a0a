"""PyTorch's FlexAttention, served by Rapt: fused in both passes, with nothing to compile."""

from rapt.compat.flex._attention import AuxOutput, AuxRequest, FlexKernelOptions, flex_attention
from rapt.compat.flex._block_mask import BlockMask, create_block_mask
from rapt.compat.flex._functions import and_masks, create_mask, noop_mask, or_masks

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "FlexKernelOptions",
    "and_masks",
    "create_block_mask",
    "create_mask",
    "flex_attention",
    "noop_mask",
    "or_masks",
]
