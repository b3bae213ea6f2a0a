"""The first derivatives of attention, in eager mode and inside the operators."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rapt import _native
from rapt._arrays.torch import internals, library, seeds
from rapt._calls import Call
from rapt._errors import UnsupportedError
from rapt._torch import passes, schema, vmap
from rapt._torch.point import FALLBACK, Point, keep, plain_upstream


def check_differentiable(call: Call) -> None:
    if getattr(call.get("alibi"), "requires_grad", False) and torch.is_grad_enabled():
        raise UnsupportedError(
            "alibi requires a gradient, which Rapt does not give its slopes; "
            "expected a detached tensor. A bias can be learned."
        )


class Attention(internals.KernelFunction):  # type: ignore[misc]
    """Attaches the backward and tangent passes to the results of a forward pass that has run."""

    @staticmethod
    def forward(ctx: Any, run: tuple[Any, ...], *tensors: torch.Tensor) -> Any:
        (*results, statistics, ran_on), ctx.keys, ctx.scalars, ctx.is_eager = run
        ctx.fallback = FALLBACK.get()
        # Autograd may drop and recompute what it saves, and sees it change.
        kept = results[0], statistics, ran_on, *keep(tensors)
        ctx.save_for_backward(*kept)
        if not ctx.is_eager:
            ctx.save_for_forward(*kept)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, grad_out: Any, grad_lse: Any = None) -> tuple[Any, ...]:
        if grad_out is None and grad_lse is None:
            return (None,) * len(ctx.needs_input_grad)
        # Under a checkpoint, the saved tensors may be read only once.
        differentiate = functools.partial(_differentiate, ctx, ctx.saved_tensors)
        return None, *vmap.over_batched_gradients(differentiate, grad_out, grad_lse)

    @staticmethod
    def jvp(ctx: Any, _run: None, *tangents: torch.Tensor | None) -> tuple[Any, ...]:
        with internals.forward_mode_enabled():
            point = _point_of(ctx, [library.primal_of(x) for x in ctx.saved_tensors])
            pushed = vmap.over_batched_gradients(lambda *own: point.push_forward(own), *tangents)
        return tuple(pushed if ctx.scalars.get("return_lse") else pushed[:1])


def _point_of(ctx: Any, kept: Sequence[Any]) -> Point:
    return Point(ctx.keys, kept[3:], ctx.scalars, passes.Saved(*kept[:3]), ctx.fallback)


def _differentiate(ctx: Any, kept: Sequence[Any], *upstream: Any) -> Sequence[Any]:
    # Grad mode is on if a graph of this pass is wanted, which only the operator records.
    if torch.is_grad_enabled():
        return _point_of(ctx, kept).pull_back(internals.gradients_asked_of(ctx)[1:], upstream)
    wanted = ctx.needs_input_grad[1:]
    if not ctx.is_eager or internals.is_intercepted():
        return _point_of(ctx, kept).pull_back(wanted, upstream)
    saved, tensors = passes.Saved(*kept[:3]), kept[3:]
    call = schema.join(dict(ctx.scalars), ctx.keys, tensors)
    grad_out, grad_lse = plain_upstream(saved.out, *upstream)
    with internals.profiled("rapt::backward", tensors[:3]):
        return passes.backward(call, ctx.keys, tensors, wanted, saved, grad_out, grad_lse)


def attend_eagerly(arguments: _native.Arguments) -> Any:
    call = arguments.call
    check_differentiable(call)
    keys, tensors, scalars = passes.take_apart(call)
    if "window" in scalars:
        # The caller may change its list before the backward pass.
        scalars["window"] = tuple(scalars["window"])
    results = passes.forward(arguments)
    if tensors[0].is_cuda:
        # Saved-tensor hooks may copy `ran_on`, and a copy on a GPU leads nowhere.
        scalars["backend"] = passes.backend_of(results[-1])
    recorded = Attention.apply((results, keys, scalars, True), *tensors)
    return recorded if len(recorded) > 1 else recorded[0]


def record(call: Call, proceed: Callable[[Call], Any]) -> list[torch.Tensor]:
    """The autograd kernel of the forward operator."""
    check_differentiable(call)
    if call.get("dropout", 0.0) > 0:
        seeds.keep_replayable()
    gives_saved = call.pop("_saves", False)
    keys, tensors, scalars = passes.take_apart(call)
    results = proceed({**call, "_saves": True})
    recorded = Attention.apply((results, keys, scalars, False), *tensors)
    return [*recorded, *results[-2:]] if gives_saved else list(recorded)
