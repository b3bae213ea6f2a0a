"""What the drop-ins ask of their tensor arguments."""

import torch

from rapt import _scalars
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
