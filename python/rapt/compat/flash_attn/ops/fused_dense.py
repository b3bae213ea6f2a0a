"""Linear layers that may hand back their input too. Rapt lacks their tensor-parallel forms."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rapt._errors import ArgumentError, UnsupportedError
from rapt.compat.flash_attn.ops.activations import sqrelu_fwd

__all__ = ["FusedDense", "FusedMLP"]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_approx": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "sqrelu": sqrelu_fwd,
}


class FusedDense(nn.Linear):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        return_residual: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.return_residual = return_residual

    def forward(self, x: Tensor, process_group: None = None) -> Any:
        _refuse(process_group)
        out = super().forward(x)
        return (out, x) if self.return_residual else out


class FusedMLP(nn.Module):
    """Two linear layers around an activation. `checkpoint_lvl` and `heuristic` have no effect."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        bias1: bool = True,
        bias2: bool = True,
        activation: str = "gelu_approx",
        return_residual: bool = False,
        checkpoint_lvl: int = 0,
        heuristic: int | str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if activation not in _ACTIVATIONS:
            raise ArgumentError(f"activation is {activation!r}; expected one of {[*_ACTIVATIONS]}")
        self.activation, self.return_residual = activation, return_residual
        self.checkpoint_lvl, self.heuristic = checkpoint_lvl, heuristic
        hidden = hidden_features or 4 * in_features
        self.fc1 = nn.Linear(in_features, hidden, bias1, device, dtype)
        self.fc2 = nn.Linear(hidden, out_features or in_features, bias2, device, dtype)

    def forward(self, x: Tensor, process_group: None = None) -> Any:
        _refuse(process_group)
        out = self.fc2(_ACTIVATIONS[self.activation](self.fc1(x)))
        return (out, x) if self.return_residual else out


def _refuse(process_group: object) -> None:
    if process_group is not None:
        raise UnsupportedError(
            "process_group is given, but Rapt has no tensor-parallel linear layers; expected None"
        )
