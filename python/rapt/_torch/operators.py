"""Gives the private operators their kernels."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from rapt._arrays.torch import library
from rapt._call import Call
from rapt._torch import autograd, calls, flops, passes, schema, shapes, vmap


def _wanted(call: Call, flags: Sequence[bool]) -> list[str]:
    return list(itertools.compress(call.arrays(), flags))


def _forward(out_type: torch.dtype, *arguments: Any) -> Any:
    saved, lse = passes.forward(schema.to_call(arguments), True, passes.type_name(out_type))
    return saved.out, lse, saved.statistics, saved.ran_on


def _forward_shapes(out_type: torch.dtype, *arguments: Any) -> Any:
    return shapes.forward(schema.to_call(arguments), out_type)


def _backward(*arguments: Any) -> list[torch.Tensor]:
    out, statistics, ran_on, grad_out, grad_lse, flags, *_ = arguments
    call = schema.to_call(arguments)
    saved = passes.Saved(out, statistics, ran_on)
    return passes.backward(call, saved, grad_out, grad_lse, _wanted(call, flags))


def _backward_shapes(*arguments: Any) -> list[torch.Tensor]:
    _out, _statistics, _ran_on, _grad_out, _grad_lse, flags, *_ = arguments
    call = schema.to_call(arguments)
    return shapes.backward(call, _wanted(call, flags))


def register(name: str, run: Any, fake: Any, record: Any, batched: Any) -> None:
    def count_and_record(*arguments: Any) -> Any:
        flops.teach_counters()
        return record(*arguments)

    # One kernel for every device, so that a tensor on the wrong one gets Rapt's own error.
    library.LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    # torch.library.register_autograd would drop forward-mode tangents, and fail in torch.func.grad.
    library.LIBRARY.impl(name, count_and_record, "Autograd")
    torch.library.register_fake(f"rapt::{name}", fake, lib=library.LIBRARY)
    if batched is not None:
        torch.library.register_vmap(f"rapt::{name}", batched, lib=library.LIBRARY)


for _suffix in ("", schema.TWIN):
    register(f"forward{_suffix}", _forward, _forward_shapes, autograd.record_forward, vmap.forward)
    register(
        f"backward{_suffix}", _backward, _backward_shapes, autograd.record_backward, vmap.backward
    )


def attend(call: Call, out_type: torch.dtype) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The result, the lse and the statistics."""
    flops.teach_counters()  # Inference mode skips the autograd kernel.
    arguments = schema.to_arguments(calls.as_tensors(call))
    out, lse, statistics, _ = schema.forward_for(call)(out_type, *arguments)
    return out, lse, statistics
