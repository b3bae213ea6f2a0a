"""The RMS norms of flash-attn's CUDA extension."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from rapt.compat.flash_attn.ops import _dropout_add_norm as _norm
from rapt.compat.flash_attn.ops.triton import layer_norm as _triton

__all__ = [
    "DropoutAddRMSNorm",
    "RMSNorm",
    "dropout_add_rms_norm",
    "dropout_add_rms_norm_parallel_residual",
    "rms_norm",
]

dropout_add_rms_norm = partial(_norm.dropout_add_norm, True)
dropout_add_rms_norm_parallel_residual = partial(_norm.dropout_add_norm_parallel_residual, True)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Any:
    return _triton.rms_norm_fn(x, weight, None, eps=epsilon)


class RMSNorm(_triton.RMSNorm):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, device=device, dtype=dtype)


class DropoutAddRMSNorm(_norm.DropoutAddNorm):
    _is_rms_norm = True
