"""The layer norms of flash-attn's CUDA extension."""

from functools import partial
from typing import Any

from torch import Tensor

from rapt.compat.flash_attn.ops import _dropout_add_norm as _norm
from rapt.compat.flash_attn.ops.triton.layer_norm import layer_norm_fn

__all__ = [
    "DropoutAddLayerNorm",
    "dropout_add_layer_norm",
    "dropout_add_layer_norm_parallel_residual",
    "layer_norm",
]

dropout_add_layer_norm = partial(_norm.dropout_add_norm, False)
dropout_add_layer_norm_parallel_residual = partial(_norm.dropout_add_norm_parallel_residual, False)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Any:
    return layer_norm_fn(x, weight, bias, eps=epsilon)


class DropoutAddLayerNorm(_norm.DropoutAddNorm):
    _is_rms_norm = False
