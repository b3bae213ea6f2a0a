"""Splits a tensor into views, and joins such views again without a copy."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rapt._arrays.torch import internals


def unbind(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    return x.unbind(dim)


def get_stack_strides(tensors: Sequence[Tensor], dim: int) -> tuple[int, ...] | None:
    """The strides of their stack, if they are like views that lie evenly in one storage."""
    if len(tensors) < 2 or not -tensors[0].ndim - 1 <= dim <= tensors[0].ndim:
        return None
    first = tensors[0]
    step = int(tensors[1].storage_offset() - first.storage_offset())
    is_even = step >= 0 and all(
        (x.dtype, x.shape, x.stride()) == (first.dtype, first.shape, first.stride())
        and x.untyped_storage() is first.untyped_storage()
        and x.storage_offset() == first.storage_offset() + n * step
        for n, x in enumerate(tensors)
    )
    return _inserted(first.stride(), dim, step) if is_even else None


def stack_or_none(tensors: Sequence[Tensor], dim: int) -> Tensor | None:
    """`torch.stack`, if that can be a view."""
    if internals.is_transforming() or internals.in_forward_mode():
        return None  # A transform hides the storage, and the tangents may lie anywhere.
    strides = get_stack_strides(tensors, dim)
    stack: Any = _Stack.apply
    return None if strides is None else stack(dim, strides, *tensors)


def _inserted(numbers: Sequence[int], dim: int, number: int) -> tuple[int, ...]:
    at = dim % (len(numbers) + 1)
    return *numbers[:at], number, *numbers[at:]


class _Stack(torch.autograd.Function):
    """The view is made of the first tensor alone, yet each must get its own gradient."""

    @staticmethod
    def forward(ctx: Any, dim: int, strides: tuple[int, ...], *tensors: Tensor) -> Tensor:
        ctx.dim = dim
        return tensors[0].as_strided(_inserted(tensors[0].shape, dim, len(tensors)), strides)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return None, None, *gradient.unbind(ctx.dim)
