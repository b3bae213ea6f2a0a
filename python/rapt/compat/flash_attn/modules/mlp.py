"""The feed-forward modules that models import beside `MHA`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rapt.compat.flash_attn.ops.fused_dense import FusedMLP

__all__ = ["FusedMLP", "GatedMlp", "Mlp"]


class Mlp(nn.Module):
    """Two linear layers around an activation, by default four times as wide as the input."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: Callable[[Tensor], Tensor] = functional.gelu,
        bias1: bool = True,
        bias2: bool = True,
        return_residual: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.activation, self.return_residual = activation, return_residual
        hidden = hidden_features or 4 * in_features
        self.fc1 = nn.Linear(in_features, hidden, bias1, device, dtype)
        self.fc2 = nn.Linear(hidden, out_features or in_features, bias2, device, dtype)

    def forward(self, x: Tensor) -> Any:
        out = self.fc2(self.activation(self.fc1(x)))
        return (out, x) if self.return_residual else out


class GatedMlp(nn.Module):
    """The first half of `fc1`'s channels is gated by the activation of the second."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: Callable[[Tensor], Tensor] = functional.sigmoid,
        bias1: bool = True,
        bias2: bool = True,
        multiple_of: int = 128,
        return_residual: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.activation, self.return_residual = activation, return_residual
        hidden = hidden_features or 8 * in_features // 3
        hidden += -hidden % multiple_of
        self.fc1 = nn.Linear(in_features, 2 * hidden, bias1, device, dtype)
        self.fc2 = nn.Linear(hidden, out_features or in_features, bias2, device, dtype)

    def forward(self, x: Tensor) -> Any:
        values, gates = self.fc1(x).chunk(2, -1)
        out = self.fc2(values * self.activation(gates))
        return (out, x) if self.return_residual else out
