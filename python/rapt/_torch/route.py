"""Chooses how a call on tensors reaches C++."""

from typing import Any

import torch

from rapt import _native
from rapt._api import threads as _threads
from rapt._api.backends import scoped_backend
from rapt._arrays import check_kind
from rapt._arrays.torch import internals
from rapt._arrays.torch.kind import TORCH
from rapt._call import Call
from rapt._errors import ArgumentError, UnsupportedError
from rapt._forward import forward
from rapt._torch import autograd, calls, operators


def check_untracked(out: Any, call: Call) -> None:
    if torch.is_grad_enabled() and (call.needs_gradient() or getattr(out, "requires_grad", False)):
        arrays = {**call.arrays(), "out": out}
        name = next(name for name in arrays if getattr(arrays[name], "requires_grad", False))
        raise UnsupportedError(
            f"{name} requires a gradient, which a result written to out cannot carry; "
            "expected no out, or a call under torch.no_grad()"
        )


def type_for(out: Any, call: Call) -> torch.dtype:
    """The type to ask an operator for."""
    if out is not None and not isinstance(out, torch.Tensor):
        check_kind("out", out, TORCH)
    dtype: torch.dtype = (call.q if out is None else out).dtype
    return dtype


def deliver(result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    """An operator's result, in `out` if there is one."""
    if out is None:
        return result
    if out.shape != result.shape or out.device != result.device:
        raise ArgumentError(
            f"out has shape {tuple(out.shape)} on {out.device}; "
            f"expected {tuple(result.shape)} on {result.device}"
        )
    return out.copy_(result)


def attend_plainly(
    q: Any, k: Any, v: Any, layout: object, causal: object, q_start: Any, scale: Any
) -> torch.Tensor | None:
    """What `attend` does with a call that has no other option, in half the time. None if the call
    needs converting, recording, profiling or refusing, which is left to `attend`."""
    if (
        internals.is_intercepted()
        or not type(q) is type(k) is type(v) is torch.Tensor
        or not q.is_cpu
        or (torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad))
        or internals.is_any_autocast_enabled()
        or internals.is_jit_tracing()
        or internals.is_profiling()
        or type(layout) is not str
        or layout not in ("bshd", "bhsd")
        or type(causal) is not bool
        or not (q_start is None or (type(q_start) is int and q_start.bit_length() < 64))
        or not (scale is None or type(scale) is float)
    ):
        return None
    result: torch.Tensor = _native.attend_plainly(
        TORCH.lender, q, k, v, layout == "bhsd", causal, q_start, scale, scoped_backend.get(),
        _threads.torch_count(),
    )  # fmt: skip
    return result


def attend(call: Call, return_lse: bool, out: Any) -> Any:
    is_intercepted = internals.is_intercepted()
    may_be_fake = not is_intercepted and type(call.q) is not torch.Tensor
    if may_be_fake and internals.is_fake(call.q) and internals.is_fake(call.k):
        # The tensors made below, such as the seed, must be fake too.
        with call.q.fake_mode:
            return attend(call, return_lse, out)

    # Asking about one device is slow, since PyTorch parses its name.
    if is_intercepted or internals.is_any_autocast_enabled():
        calls.apply_autocast(call)
    if out is not None:
        check_untracked(out, call)
    calls.complete(call)

    if is_intercepted or (call.q.is_meta and getattr(call.k, "is_meta", False)):
        result, lse, _ = operators.attend(call, type_for(out, call))
        result = deliver(result, out)
        return (result, lse) if return_lse else result
    if internals.is_jit_tracing():
        raise UnsupportedError("q is being traced by torch.jit, which cannot record Rapt")
    if not internals.is_profiling():
        return _attend_eagerly(call, return_lse, out)
    with internals.profiled("rapt::forward", (call.q, call.k, call.v)):
        return _attend_eagerly(call, return_lse, out)


def _attend_eagerly(call: Call, return_lse: bool, out: Any) -> Any:
    if not (torch.is_grad_enabled() and call.needs_gradient()):
        return forward(call, return_lse, out)
    result, lse = autograd.record_eager(calls.as_tensors(call), return_lse)
    return (result, lse) if return_lse else result


def attend_with_maxima(call: Call) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Only the operator returns the statistics, which begin with the maxima."""
    calls.apply_autocast(call)
    calls.complete(call)
    out, lse, statistics = operators.attend(call, call.q.dtype)
    return out, lse, statistics[..., 0].masked_fill(statistics[..., 1] == 0, -torch.inf)
