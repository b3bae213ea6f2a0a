"""Turns a flash-attn call into one of Rapt's, and Rapt's result into flash-attn's."""

import math

import torch
from torch import Tensor

from rapt import _scalars
from rapt._arrays.torch import inputs, seeds
from rapt._calls import Call, Operation
from rapt._errors import Error
from rapt._torch.route import run
from rapt.compat._count import served
from rapt.compat._tensors import check_axes, is_autocast
from rapt.compat.flash_attn._signed_weights import signed_weights
from rapt.compat.flash_attn._version import presented_before

Result = Tensor | tuple[Tensor, Tensor, Tensor]

DENSE = ("batch", "tokens", "heads", "channels")
PACKED = ("tokens", "heads", "channels")


def unstack(name: str, stacked: Tensor, axes: tuple[str, ...]) -> tuple[Tensor, ...]:
    """Views of the parts of "qkv" or "kv", one for each letter."""
    check_axes(name, stacked, *axes[:-2], len(name), *axes[-2:])
    return stacked.unbind(-3)


def add_options(
    call: Call,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
) -> None:
    """Gives a call Rapt's keywords for those of flash-attn that are not at their defaults."""
    if dropout_p != 0.0:
        call["dropout"] = _scalars.real("dropout_p", dropout_p)
    if softmax_scale is not None:
        call["scale"] = _scalars.real("softmax_scale", softmax_scale)
    if causal is not False:
        # flash-attn's binding takes the truth of None, and of a tensor.
        call["causal"] = bool(causal) if causal is None or isinstance(causal, Tensor) else causal
    if not isinstance(window_size, tuple) or window_size != (-1, -1):
        left, right = _scalars.sides("window_size", window_size)
        if left >= 0 or right >= 0:
            call["window"] = None if left < 0 else left, None if right < 0 else right
    if softcap != 0.0:
        cap = _scalars.real("softcap", softcap)
        call["softcap"] = None if cap <= 0 else cap
    if alibi_slopes is not None:
        # Slopes are constants to flash-attn, even when a model keeps them as a parameter.
        call["alibi"] = alibi_slopes.detach() if isinstance(alibi_slopes, Tensor) else alibi_slopes
    if presented_before(2, 1):
        call["q_start"] = 0  # Release 2.1 moved the causal diagonal from the first key to the last.


def serve(operation: Operation, call: Call, axes: tuple[str, ...], return_probs: bool) -> Result:
    """Runs and counts a call whose q has these axes. Rapt holds k and v to q's kind and rank."""
    q = call["q"]
    if not isinstance(q, Tensor) or q.ndim != len(axes):
        check_axes("q", q, *axes)
    if is_autocast(q):
        # flash-attn takes no part in autocast: the result has q's type.
        with torch.autocast(q.device.type, enabled=False):
            return serve(operation, call, axes, return_probs)
    try:
        result: Result = _with_probs(operation, call) if return_probs else run(operation, q, call)
    except Error:
        for name in "kv" if "k" in call else ():
            check_axes(name, call[name], *axes)
        raise
    served("flash_attn")
    return result


def mark_empty_rows(lse: Tensor) -> Tensor:
    """flash-attn marks a row that sees no key with +inf."""
    return lse.masked_fill(lse == -math.inf, math.inf)


def _with_probs(operation: Operation, call: Call) -> Result:
    q, drops = call["q"], "dropout" in call
    if drops:
        # Reading the dropout pattern takes further calls, which must share this one's seed.
        # It is drawn as Rapt draws it, so that asking for the pattern does not change it.
        seed = seeds.draw(inputs.home(q))
        call["seed"] = seed if seed.is_cuda else int(seed)
    out, lse = run(operation, q, {**call, "return_lse": True})
    return out, mark_empty_rows(lse), signed_weights(call) if drops else q.new_empty(0)
