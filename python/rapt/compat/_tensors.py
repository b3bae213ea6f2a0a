"""What the drop-ins ask of their tensor arguments, and the order of their results' axes."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rapt._arrays.torch import inputs
from rapt._arrays.torch.internals import is_any_autocast_enabled
from rapt._calls import ATTEND, Call
from rapt._errors import ArgumentError, wrong_type
from rapt._torch.route import run


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise wrong_type(name, value, "a PyTorch tensor")


def check_axes(name: str, tensor: Tensor, *axes: str | int) -> None:
    """Each of `axes` is a name, which stands for any size, or the size that the axis must have."""
    check_tensor(name, tensor)
    if tensor.ndim == len(axes):
        for index, axis in enumerate(axes):
            if not isinstance(axis, str) and tensor.shape[index] != axis:
                break
        else:
            return
    expected = ", ".join(str(axis) for axis in axes)
    raise ArgumentError(f"{name} has shape {tuple(tensor.shape)}; expected ({expected})")


def need_no_views(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    """Whether these are dense (B, H, L, D) tensors that broadcast nowhere, as Rapt takes them."""
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        return False
    if query.is_nested or key.is_nested or value.is_nested:
        return False
    q, k, v = query.shape, key.shape, value.shape
    return (
        len(q) == len(k) == len(v) == 4
        and q[0] == k[0] == v[0]
        and k[1] == v[1]
        and (q[1] == k[1] or (enable_gqa and k[1] > 0 and q[1] % k[1] == 0))
        and q[3] > 0
        and v[3] > 0
    )


def is_autocast(tensor: Tensor) -> bool:
    """Whether autocast is on for the tensor's device.

    Asking about one device is slow, and raises for the meta device. Dynamo can ask only that.
    """
    may_be_on = is_dynamo_compiling() or is_any_autocast_enabled()
    return may_be_on and not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def apply_autocast(call: Call) -> None:
    """Casts q, k and v before they are broadcast, since the cast of such a view is a full copy."""
    if is_autocast(call["q"]):
        for name in "qkv":
            device = call[name].device.type
            call[name] = inputs.autocast(call[name], torch.get_autocast_dtype(device), device)


def has_tokens_outside_heads(tensor: Tensor) -> bool:
    """Whether (..., H, L, D) lies in memory as (..., L, H, D)."""
    strides = tensor.stride()
    return strides[-3] < strides[-2]


def attend(call: Call) -> Any:
    return run(ATTEND, call["q"], call)


def in_order_of(query: Tensor, out: Tensor) -> Tensor:
    """Copies a 4-D result if the query's batch axis is not outermost, as in (L, B, H, D)."""
    shape, strides = query.shape, query.stride()
    if shape[0] == 1 or strides[0] == 0:
        return out
    outer = [axis for axis in (1, 2) if shape[axis] > 1 and strides[axis] > strides[0]]
    if not outer:
        return out
    others = [2, 1] if has_tokens_outside_heads(query) else [1, 2]
    order = [*(a for a in others if a in outer), 0, *(a for a in others if a not in outer), 3]
    return out.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])
