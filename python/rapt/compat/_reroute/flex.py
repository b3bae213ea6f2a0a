"""Reroutes PyTorch's FlexAttention, once the program has imported it.

Rapt changes the code of each function instead of binding its name to another. So it is reached
through every name that the function has been given, and through a `torch.compile` made earlier.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType, ModuleType
from typing import Any

from rapt.compat._reroute import serves
from rapt.compat._reroute.patching import forget_compiled_code, when_imported

Function = Callable[..., Any]


def reroute(undo: ExitStack) -> None:
    when_imported(undo, "torch.nn.attention.flex_attention", _patch)


def _patch(undo: ExitStack, module: ModuleType) -> None:
    undo.callback(_forget_traces)
    _divert(undo, module.flex_attention, _attend)
    _divert(undo, module.create_mask, _create_mask)
    _divert(undo, module.create_block_mask, _create_block_mask)
    _forget_traces()


def _diverted(*args: Any, _route: Function, _pytorchs: Function, **kwargs: Any) -> Any:
    """It runs among the globals of PyTorch's module, and so may use none."""
    return _route(_pytorchs, *args, **kwargs)


def _divert(undo: ExitStack, function: FunctionType, route: Function) -> None:
    """Make `function` call `route`, with a copy of its former self as the first argument."""
    name = function.__name__
    pytorchs = FunctionType(function.__code__, function.__globals__, name, function.__defaults__)
    pytorchs.__kwdefaults__ = function.__kwdefaults__
    changes = {
        "__signature__": inspect.signature(function),
        "__code__": _diverted.__code__.replace(co_name=name),
        "__defaults__": None,
        "__kwdefaults__": {"_route": route, "_pytorchs": pytorchs},
    }
    for attribute, value in changes.items():
        if hasattr(function, attribute):
            undo.callback(setattr, function, attribute, getattr(function, attribute))
        else:
            undo.callback(delattr, function, attribute)
        setattr(function, attribute, value)


def _forget_traces() -> None:
    forget_compiled_code()
    # Some releases remember a function's parameters by the function, and not by its code.
    getattr(sys.modules.get("torch._dynamo.variables.functions"), "_spec_cache", {}).clear()


# The drop-in is not imported sooner: the rerouting may begin in the midst of that very import.


def _attend(pytorchs: Function, /, *args: Any, **kwargs: Any) -> Any:
    import rapt.compat._reroute.flex_call as call

    return call.attend(pytorchs, *args, **kwargs)


def _create_block_mask(pytorchs: Function, /, *args: Any, **kwargs: Any) -> Any:
    import rapt.compat.flex as flex

    # A mask that is built on the CPU may be bound for an accelerator that needs PyTorch's kind.
    if _builds_here(args, kwargs) and serves(_default_device(), None):
        return _build(flex.create_block_mask, pytorchs, args, kwargs)
    return pytorchs(*args, **kwargs)


def _create_mask(pytorchs: Function, /, *args: Any, **kwargs: Any) -> Any:
    import rapt.compat.flex as flex

    if _builds_here(args, kwargs):
        return _build(flex.create_mask, pytorchs, args, kwargs)
    return pytorchs(*args, **kwargs)


def _given_device(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Both builders take their device sixth."""
    return args[5] if len(args) > 5 else kwargs.get("device")


def _builds_here(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    import torch

    given = _given_device(args, kwargs)
    if given is None:
        return serves(_default_device(), None)
    device = torch.device(given)
    return serves(device.type, device.index)


def _build(
    ours: Function, pytorchs: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    import rapt.compat._reroute.flex_call as call

    # The drop-in's own default is the CPU.
    device = _given_device(args, kwargs)
    device = _default_device() if device is None else device
    if len(args) > 5:
        args = (*args[:5], device, *args[6:])
    else:
        kwargs = {**kwargs, "device": device}
    return call.build(ours, pytorchs, device, args, kwargs)


def _default_device() -> str:
    """PyTorch's builders default to the accelerator, if there is one."""
    import torch

    if not torch.accelerator.is_available():
        return "cpu"
    return getattr(torch.accelerator.current_accelerator(), "type", "unknown")


# As in `_count`, the mark of `torch.compiler.assume_constant_result`.
_default_device._dynamo_marked_constant = True  # type: ignore[attr-defined]
