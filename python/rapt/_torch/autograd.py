"""How attention is differentiated, in eager mode and inside the operators."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from rapt._arrays.torch import internals, library
from rapt._call import Call
from rapt._errors import UnsupportedError
from rapt._torch import passes, schema, seeds, vmap

# How many arguments a function of the forward pass takes before its tensors.
_LEADING = 2


def _record(ctx: Any, call: Call, saved: passes.Saved) -> None:
    """Leaves every tensor with autograd, which may drop and recompute it, and sees it change."""
    arrays = call.arrays()
    # Autograd cannot see an inference tensor change, and so will save only a copy of one.
    tensors = [library.snapshot(x) if x.is_inference() else x for x in arrays.values()]
    ctx.save_for_backward(*saved, *tensors)
    ctx.names = list(arrays)
    ctx.call = call.with_arrays(dict.fromkeys(arrays))
    ctx.set_materialize_grads(False)


def check_differentiable(call: Call) -> None:
    if call.alibi is not None and call.alibi.requires_grad and torch.is_grad_enabled():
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


def _backward(ctx: Any, grad_out: Any, grad_lse: Any, *_: Any) -> tuple[Any, ...]:
    if grad_out is None and grad_lse is None:
        return (None,) * len(ctx.needs_input_grad)
    # Under a checkpoint, the saved tensors may be read only once.
    out, statistics, ran_on, *tensors = ctx.saved_tensors
    saved = passes.Saved(out, statistics, ran_on)
    call = ctx.call.with_arrays(dict(zip(ctx.names, tensors, strict=True)))
    flags = list(ctx.needs_input_grad[_LEADING:])

    def differentiate(of_out: Any, of_lse: Any) -> Any:
        of_out, of_lse = upstream(out, of_out, of_lse)
        # Grad mode is on if a graph of this pass is wanted, and the operator's refuses to be used.
        if ctx.is_eager and not torch.is_grad_enabled() and not internals.is_intercepted():
            wanted = [name for name, flag in zip(ctx.names, flags, strict=True) if flag]
            with internals.profiled("rapt::backward", (call.q, call.k, call.v)):
                return passes.backward(call, saved, of_out, of_lse, wanted)
        operator = schema.backward_for(call)
        return operator(*saved, of_out, of_lse, flags, *schema.to_arguments(call))

    gradients = vmap.over_batched_gradients(differentiate, grad_out, grad_lse)
    remaining = iter(gradients)
    return (*[None] * _LEADING, *[next(remaining) if flag else None for flag in flags])


def _refuse_tangent(name: str) -> NoReturn:
    raise UnsupportedError(
        f"{name} has a forward-mode tangent, but Rapt has no JVP; "
        "expected reverse mode, such as backward(), torch.func.vjp or torch.func.jacrev"
    )


class Attention(torch.autograd.Function):
    """A separate setup_context, which torch.func would need, triples the cost of a call."""

    @staticmethod
    def forward(ctx: Any, call: Call, return_lse: bool, *_: torch.Tensor) -> Any:
        saved, lse = passes.forward(call, return_lse)
        _record(ctx, call, saved)
        if call.q.is_cuda:
            # Saved-tensor hooks may copy `ran_on`, and a copy on a GPU leads nowhere.
            ctx.call.backend = passes.backend_of(saved.ran_on)
        ctx.is_eager = True
        return saved.out, lse

    backward = staticmethod(_backward)


class AttentionOperator(internals.KernelFunction):  # type: ignore[misc]
    """It saves the tensors that `Attention` does, so a checkpoint may replay one as the other."""

    @staticmethod
    def forward(ctx: Any, call: Call, proceed: Callable[[], Any], *_: torch.Tensor) -> Any:
        out, lse, statistics, ran_on = proceed()
        _record(ctx, call, passes.Saved(out, statistics, ran_on))
        ctx.is_eager = False
        ctx.mark_non_differentiable(statistics, ran_on)
        return out, lse, statistics, ran_on

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor | None) -> NoReturn:
        pairs = zip(ctx.names, tangents[_LEADING:], strict=True)
        _refuse_tangent(next(name for name, tangent in pairs if tangent is not None))


class AttentionGradients(internals.KernelFunction):  # type: ignore[misc]
    """Without this node in the graph, a second derivative would silently be zero."""

    @staticmethod
    def forward(ctx: Any, proceed: Callable[[], Any], *_: torch.Tensor | None) -> Any:
        return tuple(proceed())

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> NoReturn:
        raise UnsupportedError(
            "Rapt has no second derivative: the gradients of attention cannot be differentiated"
        )

    @staticmethod
    def jvp(ctx: Any, *_: torch.Tensor | None) -> NoReturn:
        _refuse_tangent("the gradient of attention's result")


def record_eager(call: Call, return_lse: bool) -> Any:
    """The result, and the lse or None. The call holds no array but tensors."""
    check_differentiable(call)
    return Attention.apply(call, return_lse, *call.arrays().values())


def _is_recording() -> bool:
    return torch.is_grad_enabled() or internals.in_forward_mode()


def record_forward(*arguments: Any) -> Any:
    """The autograd kernel of the forward operator."""
    call = schema.to_call(arguments)
    proceed = internals.below_autograd(schema.forward_for(call), arguments)
    if not _is_recording():
        return proceed()
    check_differentiable(call)
    if call.dropout > 0 and call.needs_gradient():
        seeds.keep_replayable()
    with internals.allow_kernel_functions():
        return AttentionOperator.apply(call, proceed, *call.arrays().values())


def record_backward(*arguments: Any) -> Any:
    """The autograd kernel of the backward operator."""
    call = schema.to_call(arguments)
    if call.dropout > 0:
        seeds.check_replayable()
    proceed = internals.below_autograd(schema.backward_for(call), arguments)
    if not _is_recording():
        return proceed()
    tensors = [leaf for leaf in internals.tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    with internals.allow_kernel_functions():
        return list(AttentionGradients.apply(proceed, *tensors))
