"""Reads a function's code, for the two things that no stand-in is told of.

One is `type(x) is torch.Tensor`, which a subclass fails. The other is a list of stand-ins that is
given to `torch.tensor`.
"""

import dis
import functools
import itertools
import sys
from collections.abc import Iterable, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from rapt._arrays import is_tensor
from rapt._errors import UnsupportedError

LIBRARIES = ("rapt", "torch", "numpy", "jax")
_IS_HEAP_TYPE = 1 << 9
_ASKS_TYPE = {("LOAD_GLOBAL", "type"), ("LOAD_ATTR", "__class__")}
_COMPARISONS = {"IS_OP", "COMPARE_OP", "CONTAINS_OP"}
_ENDS_OF_EXPRESSIONS = ("POP_", "STORE_", "RETURN_", "RAISE_")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_NAMING = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_CONST", "IMPORT_FROM", *_ATTRIBUTES)
# Python or PyTorch may call these methods of an object that is used whole.
_IMPLICIT = ("__call__", "__getitem__", "__getattr__", "forward", "backward", "setup_context")
_LEAVES = {bool, int, float, str, type(None)}
_MOST_ITEMS = 64  # A longer container is taken for data, unless its first item is callable.

# These are the names that some code uses, its strings included. One that is used whole, and so may
# be called, maps to True. A model whose attribute a function reads is no part of that function.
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


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> Names:
    """The names include those of inner functions."""
    if _compares_with_tensor(code):
        raise UnsupportedError(
            f"{code.co_name} compares a type with torch.Tensor, of which a traced value is a "
            "subclass; expected isinstance(x, torch.Tensor)"
        )
    names: Names = {}
    for step, following in itertools.pairwise(dis.get_instructions(code)):
        if isinstance(step.argval, CodeType):
            names |= {
                n: whole or names.get(n, False) for n, whole in _names_in(step.argval).items()
            }
        elif step.opname in _NAMING and isinstance(step.argval, str):
            names[step.argval] = following.opname not in _ATTRIBUTES or names.get(
                step.argval, False
            )
    return names


@functools.lru_cache(maxsize=1024)
def _imports(code: CodeType) -> list[str]:
    return [step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"]


@functools.lru_cache(maxsize=1024)
def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in LIBRARIES


class _Walk:
    """Any code may be handed any object, so each name is looked up in each object's namespaces."""

    def __init__(self) -> None:
        self.names: Names = {}
        self.spaces: list[Mapping[str, Any]] = []
        self.seen: set[tuple[int, bool]] = set()

    def visit(self, x: Any, is_whole: bool = True) -> None:
        kind: Any = type(x)
        if kind in _LEAVES or (id(x), is_whole) in self.seen or is_tensor(x):
            return
        self.seen.add((id(x), is_whole))
        parts: Iterable[Any] = ()
        if kind is FunctionType:
            self.visit_function(x)
        elif kind is MethodType:
            self.visit(x.__self__, False)
            parts = (x.__func__,)
        elif kind in (classmethod, staticmethod, property):
            parts = (x.fget if kind is property else x.__func__,)
        elif kind is functools.partial:
            parts = (x.func, *x.args, *x.keywords.values())
        elif issubclass(kind, (tuple, list, dict)):
            items = dict.values(x) if issubclass(kind, dict) else x
            parts = tuple(items) if len(x) <= _MOST_ITEMS or callable(next(iter(items))) else ()
        elif kind is not ModuleType or not _is_library(x.__name__):
            parts = self.visit_object(x, is_whole)
        for part in parts:
            self.visit(part)

    def look_up(self, spaces: Iterable[Mapping[str, Any]], names: Names) -> None:
        for space in spaces:
            for name in names:
                if name in space:
                    self.visit(space[name], names[name])

    def visit_function(self, function: FunctionType) -> None:
        space, code = function.__globals__, function.__code__
        names = {} if _is_library(space.get("__name__")) else _names_in(code)
        new = {name: whole for name, whole in names.items() if whole > self.names.get(name, -1)}
        self.names |= new
        self.look_up(tuple(self.spaces), new)
        self.look_up([space], names)
        for module in _imports(code) if names else ():
            self.visit(sys.modules.get(module), False)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                captured = cell.cell_contents
            except ValueError:
                continue  # The name is not bound yet.
            self.visit(captured, names.get(name, True))
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self.visit(default, False)

    def visit_object(self, x: Any, is_whole: bool) -> Iterable[Any]:
        """Returns what a library's object wraps, since no names tell what that object calls."""
        is_class = issubclass(type(x), type)
        classes = [
            vars(each)
            for each in (x if is_class else type(x)).__mro__
            if each.__flags__ & _IS_HEAP_TYPE and not _is_library(vars(each).get("__module__"))
        ]
        attributes = {} if is_class else getattr(x, "__dict__", {})
        spaces = [space for space in (attributes, attributes.get("_modules"), *classes) if space]
        self.spaces += spaces
        implicit = dict.fromkeys(_IMPLICIT, True) if is_whole or is_class else {}
        self.look_up(spaces, self.names | implicit)
        return tuple(attributes.values()) if is_whole and callable(x) and not classes else ()


def names_used_by(function: Any) -> Names:
    """The names in all the code that a function can reach. An exact type test there raises."""
    walk = _Walk()
    walk.visit(function)
    return walk.names
