"""One rerouted call of FlexAttention: Rapt serves it if it can, and otherwise PyTorch does."""

from typing import Any

import torch

from rapt._arrays import gpu_device
from rapt._trace import has_been_traced
from rapt._trace.torch import capture
from rapt.compat import flex
from rapt.compat._reroute import fallback, obstacles, serves
from rapt.compat._reroute.fallback import Function
from rapt.compat.flex._functions import gpu_or_none, is_score_function


def flex_attention(pytorchs: Function, /, *args: Any, **kwargs: Any) -> Any:
    reason = _obstacle(*args, **kwargs)
    return fallback.attend("flex", flex.flex_attention, pytorchs, reason, args, kwargs)


def _obstacle(
    query: Any, key: Any, value: Any, score_mod: Any = None, block_mask: Any = None,
    *_args: Any, **_kwargs: Any,
) -> str | None:  # fmt: skip
    reason = obstacles.of_inputs(query, key, value)
    if reason is not None or not torch.compiler.is_dynamo_compiling():
        return reason
    device, in_float64 = gpu_device(query), query.dtype == torch.float64
    if score_mod is not None and not capture.can_trace(score_mod, False, in_float64, device):
        return obstacles.UNTRACEABLE
    if block_mask is None or has_been_traced(block_mask.mask_mod):
        return None
    is_traceable = capture.can_trace(block_mask.mask_mod, True, False, device)
    return None if is_traceable else obstacles.UNTRACEABLE


def create_block_mask(pytorchs: Function, /, *args: Any, **kwargs: Any) -> Any:
    # A mask that is built on the CPU may be bound for an accelerator that needs PyTorch's kind.
    if not serves(_default_device(), None):
        return pytorchs(*args, **kwargs)
    return _build(flex.create_block_mask, pytorchs, args, kwargs)


def create_mask(pytorchs: Function, /, *args: Any, **kwargs: Any) -> Any:
    return _build(flex.create_mask, pytorchs, args, kwargs)


def _build(
    ours: Function, pytorchs: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """A mask from Rapt's builder, or from PyTorch's if Rapt lacks its device or cannot trace."""
    given = args[5] if len(args) > 5 else kwargs.get("device")  # Both take their device sixth.
    device = torch.device(_default_device() if given is None else given)
    if not serves(device.type, device.index):
        return pytorchs(*args, **kwargs)
    # The drop-in's own default is the CPU.
    if given is None and len(args) > 5:
        args = (*args[:5], device.type, *args[6:])
    elif given is None:
        kwargs = {**kwargs, "device": device.type}
    if torch.compiler.is_dynamo_compiling():
        function: Any = args[0] if args else kwargs.get("mask_mod", kwargs.get("mod_fn"))
        is_mask = ours is flex.create_block_mask or not is_score_function(function)
        is_traceable = capture.can_trace(function, is_mask, False, gpu_or_none(device))
        return (ours if is_traceable else pytorchs)(*args, **kwargs)
    try:
        return ours(*args, **kwargs)
    except fallback.REFUSALS:
        return pytorchs(*args, **kwargs)


def _default_device() -> str:
    """PyTorch's builders default to the accelerator, if there is one."""
    if not torch.accelerator.is_available():
        return "cpu"
    return getattr(torch.accelerator.current_accelerator(), "type", "unknown")


# As in `_count`, this is the mark of `torch.compiler.assume_constant_result`.
_default_device._dynamo_marked_constant = True  # type: ignore[attr-defined]
