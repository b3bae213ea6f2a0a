"""Mask functions: combining them, and spelling them out."""

import inspect
import math
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from rapt import _scalars
from rapt._errors import wrong_type
from rapt.compat.flex import _blocks

Mod = Callable[..., Any]
Device = torch.device | str | int

_DYNAMO_READS_CODE = torch.__version__ >= "2.7"  # This compares versions, not strings.


def noop_mask(batch: Any, head: Any, token_q: Any, token_kv: Any) -> Any:
    """The mask function that keeps every pair."""
    return batch.new_ones((), dtype=torch.bool)


def and_masks(*mask_mods: Mod) -> Mod:
    """The mask function that keeps the pairs which all of these keep."""
    _check_functions(mask_mods)

    def and_mask(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        kept = b.new_ones((), dtype=torch.bool)
        for mask_mod in mask_mods:
            kept = kept & mask_mod(b, h, q_idx, kv_idx)
        return kept

    return and_mask


def or_masks(*mask_mods: Mod) -> Mod:
    """The mask function that keeps the pairs which any of these keeps."""
    _check_functions(mask_mods)

    def or_mask(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        kept = b.new_zeros((), dtype=torch.bool)
        for mask_mod in mask_mods:
            kept = kept | mask_mod(b, h, q_idx, kv_idx)
        return kept

    return or_mask


def create_mask(
    mod_fn: Mod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Device | None = None,
) -> Tensor:
    """A function's mask as bools of (B, H, Q_LEN, KV_LEN), where None stands for 1.

    A score function, known by its five required parameters, keeps the pairs for which it does not
    turn a score of 0 into -inf. The device is by default the CPU.
    """
    check_function("mod_fn", mod_fn)

    def keeps(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return mod_fn(b.new_zeros((), dtype=torch.float32), b, h, q_idx, kv_idx) != -math.inf

    mask_mod = keeps if is_score_function(mod_fn) else mod_fn
    shape = checked_shape(B, H, Q_LEN, KV_LEN)
    pairs = _blocks.of_function(mask_mod, shape, (1, 1), gpu_or_none(device))
    return (pairs == _blocks.FULL).to(device)


def gpu_or_none(device: Device | None) -> torch.device | None:
    """What `trace_mask` takes as its device."""
    named = torch.device("cpu" if device is None else device)
    return None if named.type in ("cpu", "meta") else named


def checked_shape(B: object, H: object, Q_LEN: object, KV_LEN: object) -> _blocks.Shape:
    return (
        1 if B is None else _scalars.at_least(0, "B", B),
        1 if H is None else _scalars.at_least(0, "H", H),
        _scalars.at_least(0, "Q_LEN", Q_LEN),
        _scalars.at_least(0, "KV_LEN", KV_LEN),
    )


def check_function(name: str, function: object) -> None:
    if not callable(function):
        raise wrong_type(name, function, "a function")


def _check_functions(mask_mods: tuple[Mod, ...]) -> None:
    for index, mask_mod in enumerate(mask_mods):
        check_function(f"mask_mods[{index}]", mask_mod)


def is_score_function(function: Mod) -> bool:
    """Whether it has five required parameters."""
    function = getattr(function, "forward", function)
    is_disguised = hasattr(function, "__wrapped__") or hasattr(function, "__signature__")
    if isinstance(function, FunctionType) and not is_disguised and _DYNAMO_READS_CODE:
        # The Dynamo of PyTorch 2.11 cannot take the signature of a closure that its graph made.
        return function.__code__.co_argcount - len(function.__defaults__ or ()) == 5
    parameters = inspect.signature(function).parameters.values()
    required = sum(
        each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD
        for each in parameters
    )
    return required == 5
