"""Reads a function's code, for the two things that no stand-in is told of.

One is `type(x) is torch.Tensor`, which a subclass fails. The other is a list of stand-ins that is
given to `torch.tensor`.
"""

import dis
import functools
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from rapt._errors import UnsupportedError

LIBRARIES = ("rapt", "torch", "numpy")
_ASKS_TYPE = {("LOAD_GLOBAL", "type"), ("LOAD_ATTR", "__class__")}
_COMPARISONS = {"IS_OP", "COMPARE_OP", "CONTAINS_OP"}
_ENDS_OF_EXPRESSIONS = ("POP_", "STORE_", "RETURN_", "RAISE_")
_CALLS = frozenset({"__call__", "forward"})


def _compares_with_tensor(code: CodeType) -> bool:
    asks_type = names_tensor = False
    for step in dis.get_instructions(code):
        if step.opname in _COMPARISONS and asks_type and names_tensor:
            return True
        if step.opname.startswith(_ENDS_OF_EXPRESSIONS):
            asks_type = names_tensor = False
        elif isinstance(step.argval, str):
            asks_type |= (step.opname, step.argval) in _ASKS_TYPE
            names_tensor |= step.argval == "Tensor"
    return False


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that it and its inner functions name."""
    if _compares_with_tensor(code):
        raise UnsupportedError(
            f"{code.co_name} compares a type with torch.Tensor, of which a traced value is a "
            "subclass; expected isinstance(x, torch.Tensor)"
        )
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    return frozenset(code.co_names).union(*inner)


@functools.lru_cache(maxsize=1024)
def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in LIBRARIES


@functools.lru_cache(maxsize=1024)
def _own_classes(kind: type) -> tuple[type, ...]:
    return tuple(
        each
        for each in kind.__mro__
        if each.__module__ != "builtins" and not _is_library(each.__module__)
    )


def _visit_function(function: FunctionType, found: set[str], seen: set[int]) -> frozenset[str]:
    space = function.__globals__
    names = _CALLS if _is_library(space.get("__name__")) else _names_in(function.__code__)
    found |= names
    for name in names:
        if name in space:
            _visit(space[name], names, found, seen)
    for cell in function.__closure__ or ():
        try:
            captured = cell.cell_contents
        except ValueError:
            continue  # The name is not bound yet.
        _visit(captured, names, found, seen)
    for default in function.__defaults__ or ():
        _visit(default, names, found, seen)
    return names


def _visit_object(x: Any, names: frozenset[str], found: set[str], seen: set[int]) -> None:
    """The names that its methods use are those of its attributes too."""
    attributes = getattr(x, "__dict__", {})
    spaces = [attributes, attributes.get("_modules", {}), *map(vars, _own_classes(type(x)))]
    waiting, known = [*names, *_CALLS], {*names, *_CALLS}
    while waiting:
        name = waiting.pop()
        for member in [space[name] for space in spaces if name in space]:
            member = member.__func__ if isinstance(member, (classmethod, staticmethod)) else member
            if type(member) is FunctionType and id(member) not in seen:
                seen.add(id(member))
                more = _visit_function(member, found, seen) - known
                waiting += more
                known |= more
            else:
                _visit(member, names, found, seen)


def _visit(x: Any, names: frozenset[str], found: set[str], seen: set[int]) -> None:
    """Follows all that code which uses those names may call through `x`."""
    kind = type(x)
    if kind is int or id(x) in seen:
        return
    seen.add(id(x))
    parts: Any = ()
    if kind is FunctionType:
        _visit_function(x, found, seen)
    elif kind is ModuleType:
        if not _is_library(x.__name__):
            parts = [vars(x)[name] for name in names if name in vars(x)]
    elif kind is tuple or kind is list:
        parts = x if x and callable(x[0]) else ()
    elif kind is MethodType:
        _visit(x.__func__, names, found, seen)
        _visit(x.__self__, frozenset(found), found, seen)
    elif kind is functools.partial:
        parts = (x.func, *x.args, *x.keywords.values())
    elif _own_classes(kind):
        _visit_object(x, names, found, seen)
    elif callable(x) and kind is not type:
        parts = getattr(x, "__dict__", {}).values()  # A library's wrapper of other functions.
    for part in parts:
        _visit(part, names, found, seen)


def names_used_by(function: Any) -> set[str]:
    """With those of the functions that it names or has captured. An exact type test raises."""
    found: set[str] = set()
    _visit(function, _CALLS, found, set())
    return found
