"""Dropout, a residual connection and a norm in one call, computed in 32 bits or 64."""

# PyTorch 2.6 cannot compile the evaluation of an inner function's annotations.
from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rapt.compat._tensors import check_axes

__all__ = ["RMSNorm", "layer_norm_fn", "rms_norm_fn"]


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """Normalises the last axis of the sum `dropout(x * rowscale) + dropout(x1) + residual`.

    Returns:
        The norm under `weight` and `bias`, alone or followed by: the norm under `weight1` and
        `bias1`, if they are given; with `prenorm`, the sum; and with `return_dropout_mask`, what
        was kept of `x` and of `x1`, or None where nothing could be dropped. The sum has the type
        of `residual`. Without one it has that of `x`, or float32 if `residual_in_fp32`.
    """
    wide = torch.promote_types(x.dtype, torch.float32)
    total = x.to(wide) if rowscale is None else x.to(wide) * rowscale.reshape(*x.shape[:-1], 1)
    total, kept = _drop(total, dropout_p)
    kept1 = None
    if x1 is not None:
        check_axes("x1", x1, *x.shape)
        branch, kept1 = _drop(x1.to(wide), dropout_p)
        total = total + branch
    sum_type = torch.float32 if residual_in_fp32 else x.dtype
    if residual is not None:
        check_axes("residual", residual, *x.shape)
        total, sum_type = total + residual, residual.dtype

    def normalise(name: str, weight: Tensor, bias: Tensor | None) -> Tensor:
        check_axes(name, weight, x.shape[-1])
        weight = weight.to(total.dtype) + 1 if zero_centered_weight else weight.to(total.dtype)
        norm = functional.rms_norm if is_rms_norm else functional.layer_norm
        y: Tensor = norm(total, weight.shape, weight, eps=eps)
        return (y if bias is None else y + bias).to(out_dtype or x.dtype)

    y = normalise("weight", weight, bias)
    results: list[Tensor | None] = [y]
    if weight1 is not None:
        results.append(normalise("weight1", weight1, bias1))
    if residual_out is not None:
        total = residual_out.copy_(total)
    if prenorm:
        results.append(total.to(sum_type))
    if return_dropout_mask:
        results += kept, kept1
    if out is not None:
        results[0] = out.copy_(y)
    return results[0] if len(results) == 1 else tuple(results)


def rms_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """`layer_norm_fn`, which divides by the root mean square and subtracts no mean."""
    return layer_norm_fn(
        x, weight, bias, residual, x1, weight1, bias1, eps, dropout_p, rowscale, prenorm,
        residual_in_fp32, zero_centered_weight, True, return_dropout_mask, out_dtype, out,
        residual_out,
    )  # fmt: skip


class RMSNorm(nn.Module):
    """`rms_norm_fn` with a weight of its own. Dropout applies in training."""

    bias: None

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        zero_centered_weight: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps = eps
        self.drop = nn.Dropout(dropout_p) if dropout_p > 0 else None
        self.zero_centered_weight = zero_centered_weight
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 0 if self.zero_centered_weight else 1)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:
        dropout_p = self.drop.p if self.drop is not None and self.training else 0.0
        return rms_norm_fn(
            x, self.weight, self.bias, residual, eps=self.eps, dropout_p=dropout_p, prenorm=prenorm,
            residual_in_fp32=residual_in_fp32, zero_centered_weight=self.zero_centered_weight,
        )  # fmt: skip


def _drop(x: Tensor, dropout_p: float) -> tuple[Tensor, Tensor | None]:
    return torch.native_dropout(x, dropout_p, True) if dropout_p > 0 else (x, None)
