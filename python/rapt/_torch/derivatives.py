"""Refuses the derivatives that Rapt does not give, which would otherwise be zero unnoticed.

A tensor shows what an outer transform wants of it only to an operator's autograd kernel.
"""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch

from rapt._arrays.torch import internals, library
from rapt._calls import Call, Operation
from rapt._calls.parameters import named_arrays
from rapt._errors import UnsupportedError


def refuse_cached(name: str) -> NoReturn:
    raise UnsupportedError(
        f"{name} requires a gradient or has a tangent, which cannot pass through a KV cache; "
        "expected a detached tensor or, for a gradient, a call under torch.no_grad()"
    )


def _refuse_result() -> NoReturn:
    raise UnsupportedError(
        "a result that has no derivative in Rapt, such as that of weights or attention_backward, "
        "is differentiated; expected .detach() on it, or a call under torch.no_grad()"
    )


def _tracked(arrays: Iterable[tuple[str, Any]]) -> list[str]:
    return [name for name, x in arrays if isinstance(x, torch.Tensor) and x.requires_grad]


def check_tracked(operation: Operation, call: Call) -> None:
    """Refuses what shows before the operator is called, where torch.compile would wrap an error."""
    has_refusals = operation.derivative == "cache" or "out" in call
    if not (has_refusals and torch.is_grad_enabled()):
        return
    for name in _tracked(named_arrays(call).items()):
        if operation.derivative == "cache":
            refuse_cached(name)
        if operation.derivative == "given":
            raise UnsupportedError(
                f"{name} requires a gradient, which a result written to out cannot carry; "
                "expected no out, or a call under torch.no_grad()"
            )
        if name == "out" and call["out"].is_leaf:
            raise UnsupportedError(
                "out requires a gradient, which the result cannot carry; expected a detached tensor"
            )


def _check_zero(gradient: torch.Tensor) -> torch.Tensor:
    if gradient.any():
        _refuse_result()
    return library.zero_like(gradient)


_CHECK_ZERO: Any = library.define(
    "check_zero",
    "(Tensor gradient) -> Tensor",
    _check_zero,
    library.zero_like,
    lambda _info, _axes, gradient: (_CHECK_ZERO(gradient), None),
    library.READS_ON_HOST,
)
library.LIBRARY.impl("check_zero", lambda x: internals.below_autograd(_CHECK_ZERO, x), "Autograd")


class _Deferred(internals.KernelFunction):  # type: ignore[misc]
    """A compiled graph gives an unused result a gradient of zeros, so only others are refused."""

    @staticmethod
    def forward(ctx: Any, results: list[torch.Tensor], *tensors: torch.Tensor) -> Any:
        ctx.forms = [(x.shape, x.dtype, x.device) for x in tensors]
        return results[0]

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
        _refuse_result()


def _defer(call: Call, proceed: Callable[[Call], Any]) -> list[torch.Tensor]:
    return [_Deferred.apply([result], *named_arrays(call).values()) for result in proceed(call)]


def _refuse(call: Call, _proceed: Callable[[Call], Any]) -> NoReturn:
    refuse_cached(next(name for name, x in named_arrays(call).items() if library.has_derivative(x)))


# The autograd kernels, by an operation's `derivative`.
REFUSALS = {"deferred": _defer, "cache": _refuse}
