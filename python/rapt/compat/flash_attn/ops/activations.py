"""The activations that models borrow from flash-attn."""

from torch import Tensor
from torch.nn import functional

__all__ = ["sqrelu_fwd", "swiglu"]


def swiglu(x: Tensor, y: Tensor) -> Tensor:
    return functional.silu(x) * y


def sqrelu_fwd(x: Tensor) -> Tensor:
    return functional.relu(x).square()
