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


def _attend(pytorchs: Function, /, query: Any, *args: Any, **kwargs: Any) -> Any:
    import rapt.compat.flex as flex

    block_mask = args[3] if len(args) > 3 else kwargs.get("block_mask")
    # PyTorch cannot read Rapt's masks, so with one of them Rapt says what is wrong.
    is_served = _is_servable(query) or isinstance(block_mask, flex.BlockMask)
    return (flex.flex_attention if is_served else pytorchs)(query, *args, **kwargs)


def _is_servable(query: Any) -> bool:
    import torch

    if not isinstance(query, torch.Tensor):
        return True
    # A subclass that wraps other tensors, such as DTensor, knows only PyTorch's own operators.
    is_plain = not hasattr(query, "__tensor_flatten__")
    return is_plain and serves(query.device.type, query.device.index)


def _create_block_mask(pytorchs: Function, /, *args: Any, **kwargs: Any) -> Any:
    import rapt.compat.flex as flex

    # A mask that is built on the CPU may be bound for an accelerator that needs PyTorch's kind.
    if _builds_here(args, kwargs) and serves(_default_device(), None):
        return _on_default_device(flex.create_block_mask, args, kwargs)
    return pytorchs(*args, **kwargs)


def _create_mask(pytorchs: Function, /, *args: Any, **kwargs: Any) -> Any:
    import rapt.compat.flex as flex

    if _builds_here(args, kwargs):
        return _on_default_device(flex.create_mask, args, kwargs)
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


def _on_default_device(build: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The drop-in's own default is the CPU."""
    if _given_device(args, kwargs) is not None:
        return build(*args, **kwargs)
    if len(args) > 5:
        return build(*args[:5], _default_device(), *args[6:], **kwargs)
    return build(*args, **{**kwargs, "device": _default_device()})


def _default_device() -> str:
    """PyTorch's builders default to the accelerator, if there is one."""
    import torch

    if not torch.accelerator.is_available():
        return "cpu"
    return getattr(torch.accelerator.current_accelerator(), "type", "unknown")


# As in `_count`, the mark of `torch.compiler.assume_constant_result`.
_default_device._dynamo_marked_constant = True  # type: ignore[attr-defined]
