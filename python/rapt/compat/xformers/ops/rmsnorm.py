"""xFormers' RMS norm, over PyTorch's."""

import torch
from torch import Tensor, nn
from torch.nn import functional

__all__ = ["RMSNorm", "rms_norm", "rms_norm_add"]


def rms_norm(x: Tensor, weight: Tensor | None, eps: float = 1e-6) -> Tensor:
    """The result has x's type, whatever the weight's."""
    wide = torch.promote_types(x.dtype, torch.float32)
    scales = None if weight is None else weight.to(wide)
    return functional.rms_norm(x.to(wide), x.shape[-1:], scales, eps).to(x.dtype)


def rms_norm_add(x: Tensor, y: Tensor, weight: Tensor | None, eps: float = 1e-6) -> Tensor:
    """Adds y to x in place, and returns the norm of that."""
    return rms_norm(x.add_(y), weight, eps)


class RMSNorm(nn.Module):
    def __init__(self, dim: int, include_weight: bool = True, eps: float = 1e-6) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(dim)) if include_weight else None

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)

    def increment_and_forward_(self, x: Tensor, y: Tensor) -> Tensor:
        return rms_norm_add(x, y, self.weight, self.eps)
