"""These name a kernel of xFormers. Rapt chooses its own."""

from rapt.compat.xformers.ops.fmha.common import AttentionBwOpBase as BwOp
from rapt.compat.xformers.ops.fmha.common import AttentionFwOpBase as FwOp

__all__ = ["BwOp", "FwOp"]
