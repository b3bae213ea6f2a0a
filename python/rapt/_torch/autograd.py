"""How attention is differentiated, in eager mode and inside the operators."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from rapt import _native
from rapt._arrays.torch import internals, library, seeds
from rapt._calls import ATTEND, Call
from rapt._calls.parameters import named_arrays
from rapt._errors import UnsupportedError
from rapt._torch import passes, schema, vmap


def check_differentiable(call: Call) -> None:
    if getattr(call.get("alibi"), "requires_grad", False) and torch.is_grad_enabled():
        raise UnsupportedError(
            "alibi requires a gradient, which Rapt does not give its slopes; "
            "expected a detached tensor. A bias can be learned."
        )


def _plain(gradient: torch.Tensor | None) -> torch.Tensor | None:
    """Autograd passes on gradients whose memory does not hold their values. None is zero."""
    if gradient is None or internals.is_efficient_zero(gradient):
        return None
    return gradient.resolve_neg() if gradient.layout is torch.strided else gradient.to_dense()


def upstream(
    out: torch.Tensor, grad_out: torch.Tensor | None, grad_lse: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The gradients of out and lse, as the backward pass can read them."""
    of_out = _plain(grad_out)
    return out.new_zeros(()).expand_as(out) if of_out is None else of_out, _plain(grad_lse)


def _refuse_tangent(name: str) -> NoReturn:
    raise UnsupportedError(
        f"{name} has a forward-mode tangent, but Rapt has no JVP; "
        "expected reverse mode, such as backward(), torch.func.vjp or torch.func.jacrev"
    )


class Attention(internals.KernelFunction):  # type: ignore[misc]
    """Attaches the backward pass to the results of a forward pass that has run."""

    @staticmethod
    def forward(ctx: Any, run: tuple[Any, ...], *tensors: torch.Tensor) -> Any:
        (*results, statistics, ran_on), ctx.keys, ctx.scalars, ctx.is_eager = run
        # Autograd may drop and recompute what it saves, and sees it change. It cannot see an
        # inference tensor change, and so will save only a copy of one.
        kept = [library.snapshot(x) if x.is_inference() else x for x in tensors]
        ctx.save_for_backward(results[0], statistics, ran_on, *kept)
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
    def jvp(ctx: Any, _run: None, *tangents: torch.Tensor | None) -> NoReturn:
        named = named_arrays(schema.join({}, ctx.keys, tangents))
        _refuse_tangent(next(name for name, tangent in named.items() if tangent is not None))


def _differentiate(ctx: Any, kept: Sequence[Any], grad_out: Any, grad_lse: Any) -> list[Any]:
    saved, tensors, wanted = passes.Saved(*kept[:3]), kept[3:], ctx.needs_input_grad[1:]
    call = schema.join(dict(ctx.scalars), ctx.keys, tensors)
    grad_out, grad_lse = upstream(saved.out, grad_out, grad_lse)
    # Grad mode is on if a graph of this pass is wanted, which only the operator refuses.
    if not ctx.is_eager or torch.is_grad_enabled() or internals.is_intercepted():
        return _through_operator(call, wanted, saved, grad_out, grad_lse)
    with internals.profiled("rapt::backward", tensors[:3]):
        return passes.backward(call, ctx.keys, tensors, wanted, saved, grad_out, grad_lse)


def _through_operator(
    call: Call, wanted: Sequence[bool], saved: passes.Saved, grad_out: Any, grad_lse: Any
) -> list[Any]:
    ATTEND.normalise(call)
    if call.get("dropout", 0.0) > 0:
        seeds.check_replayable()
    call.update(zip(schema.SAVED, (*saved, grad_out), strict=True))
    found = iter(schema.BACKWARD({**call, "_grad_lse": grad_lse, "_wanted": list(wanted)}))
    return [next(found) if flag else None for flag in wanted]


class AttentionGradients(internals.KernelFunction):  # type: ignore[misc]
    """Without this node in the graph, a second derivative would silently be zero."""

    @staticmethod
    def forward(ctx: Any, gradients: Sequence[Any], *_: torch.Tensor | None) -> Any:
        return tuple(gradients)

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> NoReturn:
        raise UnsupportedError(
            "Rapt has no second derivative: the gradients of attention cannot be differentiated"
        )

    @staticmethod
    def jvp(ctx: Any, *_: torch.Tensor | None) -> NoReturn:
        _refuse_tangent("the gradient of attention's result")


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


def record_backward(call: Call, proceed: Callable[[Call], Any]) -> list[torch.Tensor]:
    """The autograd kernel of the backward operator."""
    return list(AttentionGradients.apply(proceed(call), *named_arrays(call).values()))
