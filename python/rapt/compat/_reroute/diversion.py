"""Reroutes PyTorch's FlexAttention and `varlen_attn`, once the program has imported them.

Rapt changes the code of each function instead of binding its name to another. So it is reached
through every name that the function has been given, and through a `torch.compile` made earlier.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from rapt.compat._reroute.patching import forget_compiled_code, when_imported

Function = Callable[..., Any]


def reroute_flex(undo: ExitStack) -> None:
    names = ("flex_attention", "create_mask", "create_block_mask")
    when_imported(undo, "torch.nn.attention.flex_attention", partial(_patch, names, _flex_route))


def reroute_varlen(undo: ExitStack) -> None:
    names = ("varlen_attn", "varlen_attn_out")
    when_imported(undo, "torch.nn.attention.varlen", partial(_patch, names, _varlen_route))


# The drop-ins are not imported sooner: the rerouting may begin in the midst of those very imports.


def _flex_route(name: str) -> Any:
    import rapt.compat._reroute.flex_call as call

    return getattr(call, name)


def _varlen_route(name: str) -> Any:
    import rapt.compat._reroute.varlen_call as call

    return getattr(call, name)


def _patch(names: tuple[str, ...], route: Function, undo: ExitStack, module: ModuleType) -> None:
    undo.callback(_forget_traces)
    for name in vars(module).keys() & names:  # Older releases lack some.
        _divert(undo, getattr(module, name), route)
    _forget_traces()


def _diverted(*args: Any, _name: str, _route: Function, _pytorchs: Function, **kwargs: Any) -> Any:
    """This code runs among the globals of PyTorch's module, and so may use none."""
    return _route(_name)(_pytorchs, *args, **kwargs)


def _divert(undo: ExitStack, function: FunctionType, route: Function) -> None:
    """Make `function` call its namesake from `route`, with a copy of its former self first."""
    name = function.__name__
    pytorchs = FunctionType(function.__code__, function.__globals__, name, function.__defaults__)
    pytorchs.__kwdefaults__ = function.__kwdefaults__
    changes = {
        "__signature__": inspect.signature(function),
        "__code__": _diverted.__code__.replace(co_name=name),
        "__defaults__": None,
        "__kwdefaults__": {"_name": name, "_route": route, "_pytorchs": pytorchs},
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
