"""Calls over a cache: `flash_attn_with_kvcache`, and packed queries with a `block_table`.

flash-attn takes these calls in grad mode though it has no gradient for them, and so does the
drop-in. But where flash-attn's gradients would be missing or wrong, a backward pass raises.
"""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor

from rapt._calls import ATTEND_CACHED, Call
from rapt._calls.operations import APPEND_STEP, READ_STEP
from rapt._errors import ArgumentError, UnsupportedError
from rapt._torch import constant, route
from rapt.compat._count import served
from rapt.compat._tensors import check_axes, check_tensor
from rapt.compat.flash_attn._translate import PACKED, Result, serve


def attend_paged(call: Call, block_table: Tensor, return_probs: bool) -> Result:
    k, v, (queries, keys) = call.pop("k"), call.pop("v"), call.pop("_offsets")
    check_axes("k", k, "pages", "page size", "heads", "channels")
    check_axes("v", v, "pages", "page size", "heads", "channels")
    check_axes("block_table", block_table, "batch", "pages")
    check_axes("cu_seqlens_k", keys, block_table.shape[0] + 1)
    call = {**call, "k_cache": k, "v_cache": v, "kv_lengths": keys.diff()}
    call["page_table"], call["cu_seqlens_q"] = block_table, queries
    arguments = ATTEND_CACHED, call, PACKED, return_probs
    result: Result = _without_gradient((call["q"], k, v), serve, arguments)
    return result


def append_and_attend(call: Call, k: Tensor | None, v: Tensor | None) -> Any:
    """The output and Rapt's lse."""
    check_tensor("q", call["q"])
    call.pop("q_start", None)  # No release has aligned a cache's diagonal with its first key.
    if (k is None) != (v is None):
        given, needed = "vk" if k is None else "kv"
        raise ArgumentError(f"{given} is given without {needed}; expected both")
    if k is not None:
        call["k"], call["v"] = k, v
    arguments = READ_STEP if k is None else APPEND_STEP, call["q"], call
    results = _without_gradient(call.values(), route.run, arguments)
    served("flash_attn")
    return results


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


def _without_gradient(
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
