"""The operators' results without their values, for meta and fake tensors."""

import dataclasses

import numpy as np
import torch

from rapt import _native
from rapt._arrays.kind import wrong_device
from rapt._arrays.torch import internals
from rapt._arrays.torch.kind import check_device
from rapt._call import Call
from rapt._errors import ArgumentError, ArgumentTypeError
from rapt._torch.passes import BACKEND_BYTES, type_name


def sum_type(call: Call) -> torch.dtype:
    return torch.float64 if call.q.dtype is torch.float64 else torch.float32


def tokens_and_heads(tensor: torch.Tensor, layout: str) -> tuple[int, int]:
    outer, inner = tensor.shape[-3], tensor.shape[-2]
    return (inner, outer) if layout == "bhsd" else (outer, inner)


def _zeros_like(name: str, tensor: torch.Tensor) -> _native.Array:
    """An array of that shape and type, in the memory of one element."""
    if tensor.dtype is torch.bfloat16:
        return _native.from_bfloat16_bits(name, np.broadcast_to(np.uint16(0), tensor.shape))
    try:
        zero = np.zeros((), type_name(tensor.dtype))
    except TypeError:
        raise ArgumentTypeError(f"{name} is {tensor.dtype}, which Rapt does not take") from None
    return _native.from_array(name, np.broadcast_to(zero, tensor.shape))


def _check_meta(call: Call) -> None:
    """No kernel will ever see a meta call, so C++ checks one of the same shapes and types."""
    if not (call.q.is_meta and call.k.is_meta and call.v.is_meta):
        raise wrong_device(next(name for name, x in call.arrays().items() if x.is_meta), "meta")
    q, k, v = _zeros_like("q", call.q), _zeros_like("k", call.k), _zeros_like("v", call.v)
    # Zeros make no block mask, and would find faults in a function that its own tables do not.
    call = call.without_mask() if call.mask_is_blocks else call
    options = dataclasses.replace(call, seed=None, mask_sizes=None).native_options(_zeros_like)
    _native.Problem(q, k, v, options, False)


def check_fake(call: Call) -> None:
    """Only what the shapes of the results rest on. The rest is checked when the graph runs."""
    for name in ("q", "k", "v"):
        tensor = getattr(call, name)
        if tensor.device.type != "meta":
            check_device(name, tensor)
        if tensor.ndim < 3:
            raise ArgumentError(f"{name} has shape {tuple(tensor.shape)}; expected at least 3 axes")


def forward(call: Call, out_type: torch.dtype) -> tuple[torch.Tensor, ...]:
    (check_fake if internals.is_fake(call.q) else _check_meta)(call)
    return results(call, out_type)


def results(call: Call, out_type: torch.dtype) -> tuple[torch.Tensor, ...]:
    q = call.q
    tokens, heads = tokens_and_heads(q, call.layout)
    rows = (*q.shape[:-3], heads, tokens)
    return (
        q.new_empty((*q.shape[:-1], call.v.shape[-1]), dtype=out_type),
        q.new_empty(rows, dtype=sum_type(call)),
        q.new_empty((*rows, 2), dtype=sum_type(call)),
        q.new_empty(0 if q.is_cuda else BACKEND_BYTES, dtype=torch.uint8),
    )


def backward(call: Call, wanted: list[str]) -> list[torch.Tensor]:
    inputs = call.arrays()
    return [torch.empty_like(inputs[name]) for name in wanted]
