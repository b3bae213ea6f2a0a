"""The names of `xformers.ops`."""

from rapt.compat.xformers.ops import fmha
from rapt.compat.xformers.ops._indexing import index_select_cat, scaled_index_add
from rapt.compat.xformers.ops._stacks import get_stack_strides, stack_or_none, unbind
from rapt.compat.xformers.ops.fmha import *  # noqa: F403
from rapt.compat.xformers.ops.rmsnorm import RMSNorm
from rapt.compat.xformers.ops.swiglu_op import SwiGLU, swiglu

AttentionMask = fmha.AttentionBias

__all__ = [
    "AttentionMask",
    "RMSNorm",
    "SwiGLU",
    "fmha",
    "get_stack_strides",
    "index_select_cat",
    "scaled_index_add",
    "stack_or_none",
    "swiglu",
    "unbind",
]
__all__ += fmha.__all__
