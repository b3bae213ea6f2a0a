"""The interface of FlashAttention 4, `flash_attn.cute`, served by Rapt."""

from rapt.compat._reroute.packages import VERSIONS as _VERSIONS
from rapt.compat.flash_attn.cute.interface import (
    TensorwiseScales,
    flash_attn_func,
    flash_attn_varlen_func,
)

__all__ = ["TensorwiseScales", "flash_attn_func", "flash_attn_varlen_func"]
__version__ = _VERSIONS["flash-attn-4"]
