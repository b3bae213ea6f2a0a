"""Brings arrays into the form that PyTorch's machinery needs."""

from typing import Any, cast

import numpy as np
import torch
from torch.utils import dlpack

from rapt._arrays import Mover, is_array, is_on_gpu, view
from rapt._arrays.torch import internals, uploads
from rapt._arrays.torch.library import SNAPSHOT, distinct, snapshot, without_repeats


def device_type(first: torch.Tensor) -> str:
    """Whose autocast a call follows."""
    if first.is_cpu or first.is_meta:
        return "cpu"
    if first.is_cuda:
        return "cuda"
    return first.device.type if torch.amp.is_autocast_available(first.device.type) else "cpu"


def home(first: torch.Tensor) -> torch.device | str:
    """Where a call's numbers go when they become tensors.

    One on the CPU would keep the compiler from putting a GPU's call in a CUDA graph.
    """
    return first.device if first.is_cuda else "cpu"


def autocast(tensor: Any, dtype: torch.dtype, device: str) -> Any:
    is_eligible = isinstance(tensor, torch.Tensor) and tensor.is_floating_point()
    if not is_eligible or tensor.device.type != device or tensor.dtype in (dtype, torch.float64):
        return tensor
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    if is_dense and not torch.is_grad_enabled() and 0 in tensor.stride():
        return without_repeats(tensor).to(dtype).expand(tensor.shape)
    return tensor.to(dtype)


def _copy(name: str, array: Any) -> torch.Tensor:
    """Another library's array as a tensor. It is a copy, since autograd cannot see it change."""
    lent = view(name, array)
    if is_on_gpu(array):
        return snapshot(dlpack.from_dlpack(array))
    is_bfloat16 = lent.dtype == "bfloat16"
    if is_bfloat16 and not isinstance(array, np.ndarray):
        return snapshot(dlpack.from_dlpack(lent.to_dlpack()))
    source: Any = np.asarray(array) if is_bfloat16 else np.from_dlpack(lent.to_dlpack())
    copy = source[(*distinct(source.strides), ...)].copy()
    if is_bfloat16:
        return torch.from_numpy(copy.view(np.int16)).view(torch.bfloat16).expand(source.shape)
    return torch.from_numpy(copy).expand(source.shape)


def as_tensor(name: str, value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    if torch.compiler.is_dynamo_compiling():
        return cast(torch.Tensor, SNAPSHOT(torch.as_tensor(value)))
    return _copy(name, value)


def frozen(name: str, array: Any) -> Any:
    """A tensor of the values that `array` has now."""
    if isinstance(array, torch.Tensor):
        return SNAPSHOT(array.detach())
    return as_tensor(name, array)


def mover_to(first: Any) -> Mover:
    """For a call on a tensor that lies on a GPU."""
    device = first.device

    def move(name: str, value: Any, is_table: bool) -> Any:
        if not isinstance(value, torch.Tensor):
            if not is_array(value):
                return value
            value = as_tensor(name, value)
        elif value.ndim > 0 and not is_table:
            return value
        # Elsewhere the back end moves what it needs, in a type that the device has.
        if not (value.is_cpu and first.is_cuda):
            return value
        if internals.is_intercepted():
            return uploads.send(name, value, device)
        view(name, value)  # The copy would read what a call on the CPU refuses to.
        if value.requires_grad and torch.is_grad_enabled():
            return uploads.send(name, value, device)
        if value.ndim == 0:
            return value  # Kernels get it by value.
        return uploads.fresh_copy(name, without_repeats(value.detach()), device).expand(value.shape)

    return move
