"""Turns flash-attn's options into Rapt's, and runs the call, for all of its generations."""

import math
from typing import Any

import torch
from torch import Tensor

from rapt import _scalars
from rapt._arrays.torch import inputs, seeds
from rapt._calls import Call, Operation
from rapt._errors import Error, UnsupportedError
from rapt._torch.route import run
from rapt.compat._tensors import check_axes, is_autocast
from rapt.compat.flash_attn._version import presented_before

Window = tuple[int | None, int | None]

DENSE = ("batch", "tokens", "heads", "channels")
PACKED = ("tokens", "heads", "channels")


def unstack(name: str, stacked: Tensor, axes: tuple[str, ...]) -> tuple[Tensor, ...]:
    """Views of the parts of "qkv" or "kv", one for each letter."""
    check_axes(name, stacked, *axes[:-2], len(name), *axes[-2:])
    return stacked.unbind(-3)


def add_scoring(
    call: Call,
    softmax_scale: float | None,
    causal: bool,
    window_size: Window,
    softcap: float | None,
) -> None:
    """Gives a call Rapt's keywords for the options of every generation that are not at defaults."""
    if softmax_scale is not None:
        call["scale"] = _scalars.real("softmax_scale", softmax_scale)
    if causal is not False:
        # flash-attn's binding takes the truth of None, and of a tensor.
        call["causal"] = bool(causal) if causal is None or isinstance(causal, Tensor) else causal
    if not isinstance(window_size, tuple) or window_size not in ((-1, -1), (None, None)):
        left, right = _scalars.sides("window_size", window_size)
        if left >= 0 or right >= 0:
            call["window"] = None if left < 0 else left, None if right < 0 else right
    if softcap is not None and softcap != 0.0:
        cap = _scalars.real("softcap", softcap)
        call["softcap"] = None if cap <= 0 else cap


def add_options(
    call: Call,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
) -> None:
    """`add_scoring`, and what only flash-attn 1 and 2 have."""
    add_scoring(call, softmax_scale, causal, window_size, softcap)
    if dropout_p != 0.0:
        call["dropout"] = _scalars.real("dropout_p", dropout_p)
    if alibi_slopes is not None:
        # Slopes are constants to flash-attn, even when a model keeps them as a parameter.
        call["alibi"] = alibi_slopes.detach() if isinstance(alibi_slopes, Tensor) else alibi_slopes
    if presented_before(2, 1):
        call["q_start"] = 0  # Release 2.1 moved the causal diagonal from the first key to the last.


def add_seed(call: Call) -> None:
    """For further calls that must drop the same weights. It is the draw that Rapt would make."""
    call["_seed_array"] = seeds.draw(inputs.home(call["q"]))


def refuse(reason: str, **arguments: object) -> None:
    """Raises for the first of these arguments that is given."""
    for name, value in arguments.items():
        if value is not None:
            raise UnsupportedError(f"{name} is given, but {reason}")


def outside_autocast(tensor: Tensor) -> torch.autocast:
    """flash-attn takes no part in autocast: the result has q's type."""
    return torch.autocast(inputs.device_type(tensor), enabled=False)


def perform(operation: Operation, call: Call, axes: tuple[str, ...]) -> Any:
    """Runs a call whose q has these axes. Rapt holds k and v to q's kind and rank."""
    q = call["q"]
    if not isinstance(q, Tensor) or q.ndim != len(axes):
        check_axes("q", q, *axes)
    if is_autocast(q):
        with outside_autocast(q):
            return perform(operation, call, axes)
    try:
        return run(operation, q, call)
    except Error:
        for name in "kv" if "k" in call else ():
            check_axes(name, call[name], *axes)
        raise


def check_given(name: str, given: Tensor | None, shape: tuple[int, ...]) -> None:
    """For a call that writes several tensors, and must find its errors before the first."""
    if given is not None:
        check_axes(name, given, *shape)


def write_into(name: str, given: Tensor | None, result: Tensor) -> Tensor:
    """The result, in the tensor that the caller has given for it, if any."""
    check_given(name, given, result.shape)
    return result if given is None else given.copy_(result)


def mark_empty_rows(lse: Tensor) -> Tensor:
    """flash-attn 2 marks a row that sees no key with +inf."""
    return lse.masked_fill(lse == -math.inf, math.inf)
