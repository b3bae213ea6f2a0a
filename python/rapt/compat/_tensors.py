"""What the drop-ins ask of their tensor arguments."""

import torch

from rapt import _scalars
from rapt._arrays.torch import inputs
from rapt._errors import ArgumentError


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise _scalars.wrong_type(name, value, "a PyTorch tensor")


def check_axes(name: str, tensor: torch.Tensor, *axes: str | int) -> None:
    """Each of `axes` is a name, which stands for any size, or the size that the axis must have."""
    check_tensor(name, tensor)
    if tensor.ndim != len(axes) or any(
        isinstance(axis, int) and tensor.shape[index] != axis for index, axis in enumerate(axes)
    ):
        expected = ", ".join(str(axis) for axis in axes)
        raise ArgumentError(f"{name} has shape {tuple(tensor.shape)}; expected ({expected})")


def is_autocast(tensor: torch.Tensor) -> bool:
    """Whether autocast is on for the tensor's device. It raises if asked about the meta device."""
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def autocast(tensor: torch.Tensor) -> torch.Tensor:
    device = tensor.device.type
    cast: torch.Tensor = inputs.autocast(tensor, torch.get_autocast_dtype(device), device)
    return cast


def has_tokens_outside_heads(tensor: torch.Tensor) -> bool:
    """Whether (..., H, L, D) lies in memory as (..., L, H, D)."""
    return tensor.stride(-3) < tensor.stride(-2)


def in_order_of(query: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """Copies a 4-D result if the query's batch axis is not outermost, as in (L, B, H, D)."""
    batch_stride = query.stride(0)
    outer = [axis for axis in (1, 2) if query.shape[axis] > 1 and query.stride(axis) > batch_stride]
    if not outer or query.shape[0] == 1 or batch_stride == 0:
        return out
    others = [2, 1] if has_tokens_outside_heads(query) else [1, 2]
    order = [*(a for a in others if a in outer), 0, *(a for a in others if a not in outer), 3]
    return out.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])
