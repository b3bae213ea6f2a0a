"""The older spellings of `layer_norm_fn`, which are alike for a layer norm and an RMS norm."""

from typing import Any

import torch
from torch import Tensor, nn

from rapt.compat.flash_attn.ops.triton.layer_norm import layer_norm_fn


def dropout_add_norm(
    is_rms_norm: bool,
    x0: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    epsilon: float,
    rowscale: Tensor | None = None,
    layerscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """The norm of `dropout(x0 * rowscale * layerscale) + residual`, that sum, and the mask."""
    x = x0 if layerscale is None else x0.to(torch.promote_types(x0.dtype, torch.float)) * layerscale
    y, total, kept, _ = layer_norm_fn(
        x, weight, bias, residual, eps=epsilon, dropout_p=dropout_p, rowscale=rowscale,
        prenorm=True, residual_in_fp32=residual_in_fp32, is_rms_norm=is_rms_norm,
        return_dropout_mask=True, out_dtype=x0.dtype,
    )  # fmt: skip
    results = [y]
    if prenorm:
        results.append(total.to(x0.dtype) if residual is None and not residual_in_fp32 else total)
    if return_dropout_mask:
        results.append(_as_bytes(kept, x0))
    return y if len(results) == 1 else tuple(results)


def dropout_add_norm_parallel_residual(
    is_rms_norm: bool,
    x0: Tensor,
    x1: Tensor | None,
    residual: Tensor | None,
    weight0: Tensor,
    bias0: Tensor | None,
    weight1: Tensor | None,
    bias1: Tensor | None,
    dropout_p: float,
    epsilon: float,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> tuple[Any, ...]:
    """Two norms of `dropout(x0) + dropout(x1) + residual`, that sum, and the two masks."""
    *norms, total, kept0, kept1 = layer_norm_fn(
        x0, weight0, bias0, residual, x1, weight1, bias1, epsilon, dropout_p, prenorm=True,
        residual_in_fp32=residual_in_fp32, is_rms_norm=is_rms_norm, return_dropout_mask=True,
    )  # fmt: skip
    results = [norms[0], None if weight1 is None else norms[1]]
    if prenorm:
        results.append(total)
    if return_dropout_mask:
        results += _as_bytes(kept0, x0), _as_bytes(kept1, x0)
    return tuple(results)


class DropoutAddNorm(nn.Module):
    """`dropout_add_norm` with a weight of its own, and for a layer norm a bias."""

    _is_rms_norm: bool
    bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        prenorm: bool = False,
        p: float = 0.0,
        eps: float = 1e-5,
        residual_in_fp32: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.prenorm, self.p, self.eps, self.residual_in_fp32 = prenorm, p, eps, residual_in_fp32
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        bias = None if self._is_rms_norm else nn.Parameter(torch.empty_like(self.weight))
        self.register_parameter("bias", bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x0: Tensor, residual: Tensor | None = None) -> Any:
        dropout_p = self.p if self.training else 0.0
        return dropout_add_norm(
            self._is_rms_norm, x0, residual, self.weight, self.bias, dropout_p, self.eps,
            prenorm=self.prenorm, residual_in_fp32=self.residual_in_fp32,
        )  # fmt: skip


def _as_bytes(kept: Tensor | None, x: Tensor) -> Tensor:
    return torch.ones_like(x, dtype=torch.uint8) if kept is None else kept.to(torch.uint8)
