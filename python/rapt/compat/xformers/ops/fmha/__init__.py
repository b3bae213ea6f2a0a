"""The names of `xformers.ops.fmha`."""

from rapt.compat.xformers.ops.fmha import attn_bias, ck, cutlass, flash, flash3, triton_splitk
from rapt.compat.xformers.ops.fmha._attention import (
    memory_efficient_attention,
    memory_efficient_attention_backward,
    memory_efficient_attention_forward,
    memory_efficient_attention_forward_requires_grad,
    memory_efficient_attention_partial,
    merge_attentions,
)
from rapt.compat.xformers.ops.fmha.attn_bias import (
    AttentionBias,
    BlockDiagonalMask,
    LowerTriangularMask,
)
from rapt.compat.xformers.ops.fmha.common import (
    AttentionBwOpBase,
    AttentionFwOpBase,
    AttentionOp,
    AttentionOpBase,
    Inputs,
)

__all__ = [
    "AttentionBias",
    "AttentionBwOpBase",
    "AttentionFwOpBase",
    "AttentionOp",
    "AttentionOpBase",
    "BlockDiagonalMask",
    "Inputs",
    "LowerTriangularMask",
    "MemoryEfficientAttentionCkOp",
    "MemoryEfficientAttentionCutlassFwdFlashBwOp",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp",
    "MemoryEfficientAttentionSplitKCkOp",
    "attn_bias",
    "ck",
    "cutlass",
    "flash",
    "flash3",
    "memory_efficient_attention",
    "memory_efficient_attention_backward",
    "memory_efficient_attention_forward",
    "memory_efficient_attention_forward_requires_grad",
    "memory_efficient_attention_partial",
    "merge_attentions",
    "triton_splitk",
]

MemoryEfficientAttentionCkOp = MemoryEfficientAttentionSplitKCkOp = ck.FwOp, ck.BwOp
MemoryEfficientAttentionCutlassFwdFlashBwOp = cutlass.FwOp, flash.BwOp
MemoryEfficientAttentionCutlassOp = cutlass.FwOp, cutlass.BwOp
MemoryEfficientAttentionFlashAttentionOp = flash.FwOp, flash.BwOp
