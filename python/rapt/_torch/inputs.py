"""Brings a call's inputs into the form that PyTorch's machinery needs."""

from typing import Any, cast

import numpy as np
import torch
from torch.utils import dlpack

from rapt._arrays import check_kind, view
from rapt._arrays.torch import TORCH
from rapt._call import Call
from rapt._torch import schema


def _distinct(strides: tuple[int, ...]) -> tuple[slice, ...]:
    """The index that leaves out a broadcast array's repeats."""
    return tuple(slice(0, 1) if stride == 0 else slice(None) for stride in strides)


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[_distinct(tensor.stride())].clone().expand(tensor.shape)


def _snapshot_of_batch(info: Any, axes: Any, tensor: torch.Tensor) -> Any:
    return schema.SNAPSHOT(tensor), axes[0]


schema.LIBRARY.impl("snapshot", snapshot, "CompositeExplicitAutograd")
torch.library.register_fake("rapt::snapshot", snapshot, lib=schema.LIBRARY)
torch.library.register_vmap("rapt::snapshot", _snapshot_of_batch, lib=schema.LIBRARY)


def autocast(tensor: Any, dtype: torch.dtype) -> Any:
    is_eligible = isinstance(tensor, torch.Tensor) and tensor.is_floating_point()
    if not is_eligible or tensor.device.type != "cpu" or tensor.dtype in (dtype, torch.float64):
        return tensor
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    if is_dense and not torch.is_grad_enabled() and 0 in tensor.stride():
        return tensor[_distinct(tensor.stride())].to(dtype).expand(tensor.shape)
    return tensor.to(dtype)


def apply_autocast(call: Call) -> None:
    """Casts q, k and v as SDPA does. Biases are read in any type, so they keep their precision."""
    dtype = torch.get_autocast_dtype("cpu")
    call.q, call.k, call.v = [autocast(tensor, dtype) for tensor in (call.q, call.k, call.v)]


def _copy(name: str, array: Any) -> torch.Tensor:
    """Another library's array as a tensor. It is a copy, since autograd cannot see it change."""
    lent = view(name, array)
    is_bfloat16 = lent.dtype == "bfloat16"
    if is_bfloat16 and not isinstance(array, np.ndarray):
        return snapshot(dlpack.from_dlpack(lent.to_dlpack()))
    source: Any = np.asarray(array) if is_bfloat16 else np.from_dlpack(lent.to_dlpack())
    copy = source[(*_distinct(source.strides), ...)].copy()
    if is_bfloat16:
        return torch.from_numpy(copy.view(np.int16)).view(torch.bfloat16).expand(source.shape)
    return torch.from_numpy(copy).expand(source.shape)


def as_tensor(name: str, value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    if name in ("k", "v"):
        check_kind(name, value, TORCH)
    if name in ("q_start", "seed") and isinstance(value, (int, torch.SymInt)):
        return torch.full((), value, dtype=torch.int64, device="cpu")
    if torch.compiler.is_dynamo_compiling():
        return cast(torch.Tensor, schema.SNAPSHOT(torch.as_tensor(value)))
    return _copy(name, value)


def frozen(name: str, array: Any) -> Any:
    """A tensor of the values that `array` has now."""
    if isinstance(array, torch.Tensor):
        return schema.SNAPSHOT(array.detach())
    return as_tensor(name, array)


def as_tensors(call: Call) -> Call:
    """The same call with a tensor for each of its arrays."""
    arrays = call.arrays()
    if all(isinstance(array, torch.Tensor) for array in arrays.values()):
        return call
    return call.with_arrays({name: as_tensor(name, array) for name, array in arrays.items()})
