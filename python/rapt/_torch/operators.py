"""Gives the private operators their kernels: to run, to give shapes, for autograd and for vmap."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from rapt._arrays.torch import internals, library
from rapt._arrays.torch.kind import has_kernels
from rapt._calls import ATTEND, MERGE, Call, Operation
from rapt._calls.parameters import named_arrays
from rapt._torch import (
    autograd,
    derivatives,
    flops,
    merge,
    passes,
    schema,
    second_order,
    shapes,
    unfused,
    vmap,
)
from rapt.masks import _block_mask

# A graph of PyTorch 2.6 guards the number of pytree types, so a later registration would recompile.
_block_mask._tensors()

Kernel = Callable[[Call], Any]
# An autograd kernel is given a call, and the rest of its dispatch.
Recorder = Callable[[Call, Kernel], Any]


def _run(operation: Operation, call: Call) -> Any:
    if "_saves" in call:
        call = dict(call)  # The back end that takes over a refused call must see the flag too.
        if call.pop("_saves"):
            return passes.forward(passes.arguments_of(operation, call))
    results = operation.run(passes.arguments_of(operation, call))
    return [results] if isinstance(results, torch.Tensor) else results and list(results)


def _register(operator: schema.Operator, native: Kernel, fake: Kernel, record: Recorder) -> None:
    def run(call: Call) -> Any:
        first = operator.operation.first_of(call)
        # A lazy device's tensors have no storage here, so C++ must not even look at them.
        if not has_kernels(first) and unfused.why_chosen(first, call):
            return unfused.run(operator, call)
        try:
            return native(call)
        except unfused.REFUSALS:
            if unfused.why_chosen(first, call) is None:
                raise
        return unfused.run(operator, call)

    def on_calls(kernel: Kernel) -> Callable[..., Any]:
        return lambda *arguments, **scalars: kernel(operator.call_of(arguments, scalars))

    def under_autograd(dispatch: Any, *arguments: Any, **scalars: Any) -> Any:
        call = operator.call_of(arguments, scalars)
        may_be_dual = scalars.get(schema.MAY_BE_DUAL) or internals.in_forward_mode()
        # A second trip through the dispatcher would be a third of a small compiled call's time.
        if not (torch.is_grad_enabled() or may_be_dual) and internals.is_plain_dispatch(dispatch):
            return run(call)
        flops.teach_counters()
        proceed = functools.partial(internals.below_autograd, operator)
        if not any(map(library.has_derivative, named_arrays(call).values())):
            return proceed(call)
        with internals.allow_kernel_functions():
            return record(call, proceed)

    for name, overload in zip(operator.names, operator.overloads, strict=True):
        # One kernel for every device, so that a tensor on the wrong one gets Rapt's own error.
        library.LIBRARY.impl(name, on_calls(run), "CompositeExplicitAutograd")
        # register_autograd would drop forward-mode tangents, and fail in torch.func.grad.
        library.LIBRARY.impl(name, under_autograd, "Autograd", with_keyset=True)
        torch.library.register_fake(overload, on_calls(fake), lib=library.LIBRARY)
        if not operator.operation.writes:
            torch.library.register_vmap(overload, vmap.rule_for(overload), lib=library.LIBRARY)


_RECORDERS: dict[Operation, Recorder] = {ATTEND: autograd.record, MERGE: merge.record}

for _operator in schema.OPERATORS.values():
    _operation = _operator.operation
    _register(
        _operator,
        functools.partial(_run, _operation),
        functools.partial(shapes.results, _operation),
        _RECORDERS.get(_operation) or derivatives.REFUSALS[_operation.derivative],
    )
_register(schema.BACKWARD, passes.run_backward, shapes.gradients, second_order.Backward.record)
_register(schema.TANGENT, passes.run_tangent, passes.empty_tangents, second_order.Tangent.record)
_register(
    schema.BACKWARD_TANGENT,
    passes.run_backward,
    shapes.gradients,
    second_order.BackwardTangent.record,
)


def call_operator(operation: Operation, call: Call) -> list[torch.Tensor]:
    flops.teach_counters()  # Inference mode skips the autograd kernel.
    return list(schema.OPERATORS[operation.name](call) or ())
