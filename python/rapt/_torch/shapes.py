"""The operators' results without their values, for meta and fake tensors."""

import itertools
from typing import Any

import torch

from rapt import _native
from rapt._arrays import has_values
from rapt._arrays.kind import wrong_device
from rapt._arrays.torch import internals
from rapt._calls import ATTEND, Call, Operation
from rapt._calls.functions import without_mask
from rapt._calls.operations import lse_shape
from rapt._calls.parameters import OF_ONE_KIND, map_arrays, named_arrays
from rapt._torch import passes


def sum_type(tensor: torch.Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype is torch.float64 else torch.float32


def check_devices(call: Call) -> None:
    """One meta argument is enough to skip a kernel, which must not go unnoticed by real ones."""
    tensors = named_arrays({key: call[key] for key in call if key in OF_ONE_KIND})
    if any(has_values(tensor) for tensor in tensors.values()):
        metas = (name for name, tensor in named_arrays(call).items() if tensor.is_meta)
        raise wrong_device(next(metas, "an argument"), "meta")


def _check_meta(call: Call) -> None:
    """No kernel will ever see a meta call, so C++ checks one of the same shapes and types."""
    # Zeros make no block mask, and would find faults in a function that its own tables do not.
    call = without_mask(call) if "_mask_bytes" in call else call
    zeros = map_arrays(
        {key: value for key, value in call.items() if key not in ("_mask_sizes", "_saves")},
        lambda _key, _name, x: torch.zeros((), dtype=x.dtype, device="cpu").expand(x.shape),
    )
    _native.check_call(passes.arguments_of(ATTEND, zeros), False)


def results(operation: Operation, call: Call) -> Any:
    """Of a fake call, only what the shapes rest on is checked. The rest is when the graph runs."""
    check_devices(call)
    if operation is ATTEND and not internals.is_fake(call["q"]):
        _check_meta(call)
    return allocate(operation, call) or None


def allocate(operation: Operation, call: Call) -> list[torch.Tensor]:
    first = operation.first_of(call)
    made: list[torch.Tensor] = []
    for shape, like, is_sum in operation.results(call):
        dtype = sum_type(like) if is_sum else like.dtype
        if not made and "_out_type" in call:
            dtype = getattr(torch, call["_out_type"])
        made.append(first.new_empty(shape, dtype=dtype))
    if call.get("_transposed"):
        made[0] = made[0].new_empty(made[0].transpose(-3, -2).shape).transpose_(-3, -2)
    if call.get("_saves"):
        made.append(first.new_empty((*lse_shape(call, "q", first), 2), dtype=sum_type(first)))
        made.append(first.new_empty(0 if first.is_cuda else 1, dtype=torch.uint8))
    return made


def gradients(call: Call) -> list[torch.Tensor]:
    later = passes.take_later_apart(call)
    return [torch.empty_like(tensor) for tensor in itertools.compress(later.tensors, later.wanted)]
