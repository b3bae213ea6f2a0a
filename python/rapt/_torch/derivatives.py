"""Refuses the derivatives that Rapt does not give, which would otherwise be zero unnoticed.

A tensor shows what an outer transform wants of it only to an operator's autograd kernel.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from rapt._arrays.torch import internals, library
from rapt._errors import UnsupportedError
from rapt._torch import operators

library.LIBRARY.define("check_zero(Tensor gradient) -> Tensor", tags=library.READS_ON_HOST)
_CHECK_ZERO = torch.ops.rapt.check_zero.default


def _zero(tensor: torch.Tensor, *_: Any) -> torch.Tensor:
    return tensor.new_zeros(())


def _refuse_weights() -> NoReturn:
    raise UnsupportedError(
        "the result of weights or key_weights is differentiated, which Rapt cannot do; "
        "expected .detach() on it, or a call under torch.no_grad()"
    )


def _check_zero(gradient: torch.Tensor) -> torch.Tensor:
    if gradient.any():
        _refuse_weights()
    return _zero(gradient)


def _unrecorded(*arguments: Any) -> Any:
    return internals.below_autograd(_CHECK_ZERO, arguments)()


def _on_all_entries(operator: Any) -> Callable[..., Any]:
    return lambda info, axes, *arguments: (operator(*arguments), None)


operators.register("check_zero", _check_zero, _zero, _unrecorded, _on_all_entries(_CHECK_ZERO))


class _Weights(internals.KernelFunction):  # type: ignore[misc]
    """A compiled graph gives an unused result a gradient of zeros, so only others are refused."""

    @staticmethod
    def forward(ctx: Any, proceed: Callable[[], Any], *tensors: torch.Tensor) -> Any:
        ctx.forms = [(x.shape, x.dtype, x.device) for x in tensors]
        return proceed()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        zero = _CHECK_ZERO(gradient)
        pairs = zip(ctx.forms, ctx.needs_input_grad[1:], strict=True)
        return None, *[
            zero.to(device, dtype).expand(shape) if is_wanted else None
            for (shape, dtype, device), is_wanted in pairs
        ]

    @staticmethod
    def jvp(ctx: Any, *_: torch.Tensor | None) -> NoReturn:
        _refuse_weights()


def record_weights(operator: Any, *arguments: Any) -> Any:
    """The autograd kernel of the operators for weights."""
    proceed = internals.below_autograd(operator, arguments)
    tensors = [leaf for leaf in internals.tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    with internals.allow_kernel_functions():
        return _Weights.apply(proceed, *tensors)
