"""Traces a user's own autograd functions and operators."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from rapt._arrays.torch import internals
from rapt._errors import UnsupportedError
from rapt._trace import gradients
from rapt._trace.refusals import unknown
from rapt._trace.stand_in import StandIn, shown
from rapt._trace.tape import Tape
from rapt._trace.torch.stand_in import TensorStandIn, captured
from rapt._trace.value import lift, rule, tape_of

# Whether a custom backward gives the gradient of what is being traced.
_is_gradient_given: ContextVar[bool] = ContextVar("is_gradient_given", default=False)


class _Context:
    """What an autograd function's setup_context and backward take as ctx."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self._rapt_is_constant = False  # Users keep attributes of their own here.
        self._rapt_saved: tuple[Any, ...] = ()

    def save_for_backward(self, *tensors: Any) -> None:
        self._rapt_saved = tensors

    def save_for_forward(self, *tensors: Any) -> None:
        """The backward function gives the slopes for forward mode too."""

    def set_materialize_grads(self, value: bool) -> None:
        """The one output always has a gradient."""

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self._rapt_is_constant = True

    def mark_dirty(self, *tensors: Any) -> None:
        raise UnsupportedError("an autograd.Function changes its input; expected a new value")


def apply_with_backward(
    name: str,
    inputs: Sequence[Any],
    forward: Callable[[], Any],
    backward: Callable[[StandIn, Callable[[Any], Any]], Sequence[Any]],
) -> Any:
    """The value of `forward`, with the gradients for `inputs` that `backward` gives.

    That must pass what `forward` saved through its second argument, so that a saved output has the
    custom gradient too, as it has in PyTorch's second derivatives.
    """
    tape = tape_of(inputs)
    token = _is_gradient_given.set(True)
    try:
        values, returned = lift(tape, inputs), forward()

        def run_backward(gradient: Any, output: Any) -> Sequence[Any]:
            return backward(shown(gradient), lambda x: shown(output) if x is returned else x)

        return shown(gradients.with_backward(name, values, lift(tape, returned), run_backward))
    finally:
        _is_gradient_given.reset(token)


def _apply_function(tape: Tape, function: Any, *given: Any) -> Any:
    inputs = [captured(tape, x) for x in given]
    context = _Context(tuple(gradients.is_differentiable(x) for x in lift(tape, inputs)))

    def forward() -> Any:
        output = function.forward(*inputs)
        function.setup_context(context, tuple(inputs), output)
        return output

    def backward(gradient: StandIn, unpack: Callable[[Any], Any]) -> Sequence[Any]:
        if context._rapt_is_constant:
            return [None] * len(inputs)
        context.saved_tensors = tuple(map(unpack, context._rapt_saved))
        found = function.backward(context, gradient)
        return found if isinstance(found, tuple) else (found,)

    return apply_with_backward(function.__name__, inputs, forward, backward)


class _Carrier(torch.Tensor):
    """Takes a stand-in to an operator's kernel. One in C++ would read memory, so it has some."""

    carried: TensorStandIn

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.untyped_storage:
            # PyTorch checks that an operator's result is no alias of its input.
            return super().__torch_function__(function, types, args, kwargs)  # type: ignore[no-untyped-call]
        args, kwargs = internals.tree_map(_unload, (args, kwargs or {}))
        if function.__name__ == "__get__":
            result = getattr(args[0], function.__self__.__name__)
        else:
            result = TensorStandIn.__torch_function__(function, types, args, kwargs)
        return internals.tree_map(_load, result)


def _load(value: Any) -> Any:
    if not isinstance(value, TensorStandIn):
        return value
    carrier = internals.plain_zeros(_Carrier, value.shape, value.dtype)
    carrier.carried = value
    return carrier


def _unload(tensor: Any) -> Any:
    return tensor.carried if isinstance(tensor, _Carrier) else tensor


def _open_operator(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> StandIn:
    """Traces the operator's CPU kernel, which must be Python that calls PyTorch."""
    result = internals.run_cpu_kernel(operator, *internals.tree_map(_load, (args, kwargs)))
    if not isinstance(result, _Carrier):
        raise unknown(str(operator))
    return result.carried


@rule("torch.user_defined")
def _call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Something that is no part of PyTorch has been called on a stand-in."""
    tape = tape_of(args, kwargs)
    if function is internals.apply_autograd_function:
        return _apply_function(tape, *args)
    is_operator = hasattr(getattr(function, "default", function), "redispatch")
    # An operator may have a gradient of its own, which its kernel does not show.
    if is_operator and (tape.is_recording is None or _is_gradient_given.get()):
        return _open_operator(function, args, kwargs)
    raise unknown(str(function) if is_operator else function.__name__)
