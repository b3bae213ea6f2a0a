"""Reads a function's code, for the two things that no stand-in is told of.

One is `type(x) is torch.Tensor`, which a subclass fails. The other is a list of stand-ins that is
given to `torch.tensor`.
"""

import dis
import functools
import itertools
from collections.abc import Iterable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from rapt._errors import UnsupportedError

LIBRARIES = ("rapt", "torch", "numpy")
_IS_HEAP_TYPE = 1 << 9
_ASKS_TYPE = {("LOAD_GLOBAL", "type"), ("LOAD_ATTR", "__class__")}
_COMPARISONS = {"IS_OP", "COMPARE_OP", "CONTAINS_OP"}
_ENDS_OF_EXPRESSIONS = ("POP_", "STORE_", "RETURN_", "RAISE_")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_CALLS = {"__call__": True, "forward": True}

# The names that some code uses. One that is used whole, and so may be called, maps to True. A model
# whose attribute a function reads is no part of that function.
Names = dict[str, bool]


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


def _merge(names: Names, more: Iterable[tuple[str, bool]]) -> None:
    for name, is_whole in more:
        names[name] = is_whole or names.get(name, False)


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> Names:
    """With those of its inner functions."""
    if _compares_with_tensor(code):
        raise UnsupportedError(
            f"{code.co_name} compares a type with torch.Tensor, of which a traced value is a "
            "subclass; expected isinstance(x, torch.Tensor)"
        )
    names: Names = {}
    for step, following in itertools.pairwise(dis.get_instructions(code)):
        if isinstance(step.argval, CodeType):
            _merge(names, _names_in(step.argval).items())
        elif step.opname in ("LOAD_GLOBAL", "LOAD_DEREF", *_ATTRIBUTES):
            _merge(names, [(step.argval, following.opname not in _ATTRIBUTES)])
    return names


@functools.lru_cache(maxsize=1024)
def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in LIBRARIES


def _own_classes(kind: Any) -> list[type]:
    """Not cached, since a class may hold tensors: `parametrize` makes one for each module."""
    return [
        each
        for each in kind.__mro__
        if each.__flags__ & _IS_HEAP_TYPE and not _is_library(getattr(each, "__module__", None))
    ]


class _Walk:
    __slots__ = ("found", "seen")

    def __init__(self) -> None:
        self.found: set[str] = set()
        self.seen: set[int] = set()

    def visit(self, x: Any, names: Names, is_whole: bool = True) -> None:
        """Follows all that code which uses those names may call through `x`."""
        kind: Any = type(x)
        if kind is int or kind is float or id(x) in self.seen:
            return
        self.seen.add(id(x))
        parts: Any = ()
        if kind is FunctionType:
            self.visit_function(x)
        elif kind is ModuleType:
            if not _is_library(x.__name__):
                self.visit_object(x, names)
        elif kind is tuple or kind is list:
            parts = x if x and callable(x[0]) else ()
        elif kind is MethodType and type(x.__func__) is FunctionType:
            self.visit(x.__self__, self.visit_function(x.__func__), False)
        elif kind is functools.partial:
            parts = (x.func, *x.args, *x.keywords.values())
        elif _own_classes(kind):
            self.visit_object(x, names | _CALLS if is_whole else names)
        elif is_whole and callable(x) and not isinstance(x, type):
            parts = getattr(x, "__dict__", {}).values()  # A library's wrapper of other functions.
        for part in parts:
            self.visit(part, names)

    def visit_function(self, function: FunctionType) -> Names:
        space, code = function.__globals__, function.__code__
        names = {} if _is_library(space.get("__name__")) else _names_in(code)
        self.found.update(names)
        for name in names:
            if name in space:
                self.visit(space[name], names, names[name])
        if function.__closure__:
            for name, cell in zip(code.co_freevars, function.__closure__, strict=True):
                try:
                    captured = cell.cell_contents
                except ValueError:
                    continue  # The name is not bound yet.
                self.visit(captured, names, names.get(name, True))
        for default in function.__defaults__ or ():
            self.visit(default, names, False)
        return names

    def visit_object(self, x: Any, names: Names) -> None:
        """The names that its methods use are those of its attributes too."""
        attributes = getattr(x, "__dict__", {})
        classes = [vars(each) for each in _own_classes(x.__class__)]
        spaces = [attributes, attributes.get("_modules") or {}, *classes]
        waiting = [names]
        while waiting:
            names = waiting.pop()
            for space, name in itertools.product(spaces, names):
                if name not in space:
                    continue
                member = space[name]
                member = member.__func__ if type(member) in (classmethod, staticmethod) else member
                is_method = type(member) is FunctionType and space is not attributes
                if is_method and id(member) not in self.seen:
                    self.seen.add(id(member))
                    waiting.append(self.visit_function(member))
                else:
                    self.visit(member, names, names[name])


def names_used_by(function: Any) -> set[str]:
    """With those of the functions that it names or has captured. An exact type test raises."""
    walk = _Walk()
    walk.visit(function, {})
    return walk.found
