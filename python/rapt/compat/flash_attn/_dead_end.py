"""Calls that have no gradient: those over a KV cache, or over pages.

flash-attn takes them in grad mode, and so does the drop-in. But where flash-attn's gradients would
be missing or wrong, a backward pass raises.
"""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor

from rapt._errors import UnsupportedError
from rapt._torch import constant


def _refuse(gradient: Tensor) -> NoReturn:
    raise UnsupportedError(
        "a gradient has reached the result of attention over a KV cache or a block_table, and "
        "cannot pass through it; expected a detached result, or a call without a cache"
    )


# The compiler traces every backward pass, so an operator makes it raise only in one that runs.
_REFUSE = constant.define(
    "refuse_gradient", {"gradient": "Tensor"}, "Tensor", _refuse, lambda x: x.new_empty(())
)


class _DeadEnd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *tracked: Tensor) -> Tensor:
        ctx.kinds = [(tensor.shape, tensor.dtype) for tensor in tracked]
        return result.clone()  # An input that came back as it is could not be changed in place.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        never = _REFUSE(gradient.detach())
        return None, *(never.to(dtype).expand(shape) for shape, dtype in ctx.kinds)


def without_gradient(
    inputs: Iterable[object], run: Callable[..., Any], arguments: tuple[Any, ...]
) -> Any:
    """The tensor, or tensors, that `run(*arguments)` makes of `inputs`."""
    # The compiler refuses a function that is given one tensor twice.
    tracked: list[Tensor] = []
    for each in inputs if torch.is_grad_enabled() else ():
        if isinstance(each, Tensor) and each.requires_grad and not any(each is x for x in tracked):
            tracked.append(each)
    if not tracked:
        return run(*arguments)
    with torch.no_grad():
        results = run(*arguments)
    end: Callable[..., Tensor] = _DeadEnd.apply
    if isinstance(results, Tensor):
        return end(results, *tracked)
    return tuple(end(result, *tracked) for result in results)
