"""How a call on tensors reaches C++: directly, or through its operator if PyTorch must see it."""

from collections.abc import Callable
from typing import Any

import torch

from rapt import _native
from rapt._arrays import check_kind, has_values
from rapt._arrays.torch import inputs, internals
from rapt._arrays.torch.kind import TORCH
from rapt._calls import ATTEND, Call, Operation
from rapt._calls.parameters import OF_ONE_KIND, name_of, named_arrays
from rapt._errors import ArgumentError, UnsupportedError
from rapt._native import Arguments
from rapt._torch import autograd, derivatives, operators, passes, unfused
from rapt.masks._block_mask import BlockMask


def run(operation: Operation, first: torch.Tensor, call: Call) -> Any:
    """`first` is the call's first array. The call is changed in place."""
    if internals.is_intercepted():
        if internals.is_exporting_onnx():
            return _for_onnx(operation, call)
        return _through_operator(operation, call)
    if first.is_meta or (type(first) is not torch.Tensor and internals.is_fake(first)):
        return _without_values(operation, first, call)
    # Asking about one device is slow, since PyTorch parses its name.
    if internals.is_any_autocast_enabled():
        first = apply_autocast(operation, call)
    if internals.is_jit_tracing():
        name = name_of(call, operation.inputs[0])
        raise UnsupportedError(
            f"{name} is being traced by torch.jit, which cannot record Rapt; "
            "expected torch.export, or torch.onnx.export(..., dynamo=True)"
        )
    if not internals.is_profiling():
        return _directly(operation, first, call)
    shown = named_arrays({key: call[key] for key in operation.inputs if key in OF_ONE_KIND})
    with internals.profiled(f"rapt::{operation.name}", tuple(shown.values())):
        return _directly(operation, first, call)


def _directly(operation: Operation, first: torch.Tensor, call: Call) -> Any:
    if getattr(call.get("scale"), "requires_grad", False) and torch.is_grad_enabled():
        return _through_operator(operation, call)
    try:
        arguments = Arguments(TORCH.lender, operation, first, call)
        if not (torch.is_grad_enabled() and arguments.needs_gradient()):
            return operation.run(arguments)
        if operation is ATTEND and call.get("out") is None:
            # The dispatcher would double the time of a small training step.
            return autograd.attend_eagerly(arguments)
    except unfused.REFUSALS:
        if unfused.why_chosen(first, call) is None:
            raise
    return _through_operator(operation, call)


def _for_onnx(operation: Operation, call: Call) -> Any:
    """ONNX knows none of Rapt's operators, so the graph gets PyTorch's own."""
    if isinstance(call.get("mask"), BlockMask):
        call["mask"] = call["mask"]._function
    return _through_operator(operation, call, unfused.export)


def explain(q: torch.Tensor, call: Call) -> tuple[str, str, dict[str, str]]:
    if unfused.why_chosen(q, call) is None:
        return _native.explain(Arguments(TORCH.lender, ATTEND, q, call))
    ATTEND.prepare(TORCH, q, call)
    return unfused.explain(call)


def _without_values(operation: Operation, first: Any, call: Call) -> Any:
    required = named_arrays({key: call[key] for key in operation.inputs if key in OF_ONE_KIND})
    if any(has_values(array) for array in required.values()):
        TORCH.view(name_of(call, operation.inputs[0]), first)  # This refuses it.
    if first.is_meta:
        return _through_operator(operation, call)
    # The tensors that are made on the way, such as the seed, must be fake too.
    with first.fake_mode:
        return _through_operator(operation, call)


def _through_operator(
    operation: Operation,
    call: Call,
    operate: Callable[[Operation, Call], list[torch.Tensor]] = operators.call_operator,
) -> Any:
    out = prepare_for_operator(operation, call)
    results = operate(operation, call)
    if out is not None:
        results[0] = deliver(results[0], out)
    return None if not results else results[0] if len(results) == 1 else tuple(results)


def prepare_for_operator(operation: Operation, call: Call) -> Any:
    """Takes `out` from the call, and returns it. An operator's results are always new."""
    first = apply_autocast(operation, call)
    if "_scale_array" in operation.keys:
        _take_tensor_scale(call)
    operation.prepare(TORCH, first, call)
    derivatives.check_tracked(operation, call)
    out = call.pop("out", None)
    if out is not None:
        if not isinstance(out, torch.Tensor):
            check_kind("out", out, TORCH)
        call["_out_type"] = passes.type_name(out.dtype)
    return out


def _take_tensor_scale(call: Call) -> None:
    """The kernels get its value. Its derivatives pass through a factor on q that is exactly 1, so
    the result has the bits that a number would give."""
    q, scale = call["q"], call.get("scale")
    if not (isinstance(scale, torch.Tensor) and scale.ndim == 0 and scale.is_floating_point()):
        return
    if call.get("out") is not None:
        derivatives.check_tracked(ATTEND, {"scale": scale, "out": call["out"]})
    # A scale of 0 becomes the factor itself.
    value = scale.detach().masked_fill(scale == 0, 1)
    factor = scale / value
    if q.is_floating_point():
        call["q"] = q * (factor if factor.is_cpu else factor.to(q.device))
    call["scale"], call["_scale_array"] = None, value


def deliver(result: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    if out.shape != result.shape or out.device != result.device:
        raise ArgumentError(
            f"out has shape {tuple(out.shape)} on {out.device}; "
            f"expected {tuple(result.shape)} on {result.device}"
        )
    return out.copy_(result)


def apply_autocast(operation: Operation, call: Call) -> Any:
    """Casts as SDPA does, and returns the first array. Biases keep their precision."""
    device = inputs.device_type(operation.first_of(call))
    if torch.is_autocast_enabled(device):
        # A cache is too large to cast, so q takes its type, unless that has 8 bits.
        cache = call.get("k_cache")
        is_wide = isinstance(cache, torch.Tensor) and cache.dtype.itemsize > 1
        dtype = call["k_cache"].dtype if is_wide else torch.get_autocast_dtype(device)
        for key in operation.casts:
            call[key] = inputs.autocast(call[key], dtype, device)
    return operation.first_of(call)


def attend_with_maxima(call: Call) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The result, the lse, and each row's highest score, which has no gradient."""
    prepare_for_operator(ATTEND, call)
    # Only the operator returns the statistics, which begin with the maxima.
    call["return_lse"] = call["_saves"] = True
    out, lse, statistics, _ = operators.call_operator(ATTEND, call)
    return out, lse, statistics[..., 0].masked_fill(statistics[..., 1] == 0, -torch.inf)
