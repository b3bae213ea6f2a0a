"""Writes the guard of a function: Python code that checks all that the function can read.

A guard returns None for a function that has other code, or reaches values of other types. Otherwise
it returns a key, which holds the numbers and the shapes that the function reaches, and its arrays.
Two calls with equal keys run alike, unless they read the contents of an array.
"""

import collections
import functools
import sys
import weakref
from collections.abc import Callable, Hashable
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, TypeVar

import numpy as np

from rapt._trace import names
from rapt._trace.bytecode import Read, UnprovableError, is_free_attribute, reads_of, require
from rapt._trace.table import Table, table
from rapt._trace.traced import Traced
from rapt._trace.value import has_rule

Guard = Callable[[Any], tuple[Hashable, tuple[Any, ...]] | None]
Trusted = TypeVar("Trusted")

_MOST_LINES = 1024
_IMMUTABLE = 1 << 8  # This is Py_TPFLAGS_IMMUTABLETYPE, which only a class written in C has.
_PURE = (abs, all, any, bool, divmod, enumerate, float, int, isinstance, len, list, max, min, pow)
_PURE_BY_ID = {id(x) for x in (*_PURE, range, reversed, round, slice, sum, tuple, zip, None, ...)}
_trusted = {id(table), id(Table), id(Traced)}
_PLAIN_CLASSES: tuple[Any, ...] = (object, type, tuple, FunctionType, ModuleType, SimpleNamespace)
_FIELD = type(collections.namedtuple("Pair", "first").first)  # type: ignore[attr-defined]
_PLAIN_DESCRIPTORS = (FunctionType, staticmethod, classmethod, MemberDescriptorType, _FIELD)
_INERT_MEMBERS = ("__init__", "__call__", "__annotate_func__")


def trust(own: Trusted) -> Trusted:
    """Vouches for a function or a class of Rapt's, whose code is then not examined.

    It may depend only on its arguments and attributes, and read NumPy arrays only through `table`.
    """
    _trusted.add(id(own))
    return own


def _from_torch(*paths: str) -> tuple[Any, ...]:
    torch = sys.modules.get("torch")
    return tuple(functools.reduce(getattr, path.split("."), torch) for path in paths if torch)


def _is_numpys(kind: type) -> bool:
    return getattr(kind, "__module__", None) == "numpy"


def _is_pure(x: Any) -> bool:
    """Whether it depends only on its arguments, and shows a mode each tensor that it reads."""
    kind = type(x)
    if id(x) in _trusted or id(x) in _PURE_BY_ID or x is functools.reduce:
        return True
    if kind is type and _is_numpys(x):
        return issubclass(x, np.number | np.bool_)
    if _is_numpys(kind) and callable(x):
        return getattr(np, getattr(x, "__name__", ""), None) is x and has_rule(names.of_numpy(x))
    if kind is FunctionType:
        is_torch = x.__globals__.get("__name__") in ("torch.functional", "torch.nn.functional")
        return is_torch and has_rule(names.of_torch(x) or "")
    if kind is not BuiltinFunctionType or not isinstance(x.__self__, ModuleType | None):
        return False
    if (x.__module__ or "").partition(".")[0] != "torch":
        return bool(x.__module__ == "math")
    return hasattr(sys.modules["torch"].Tensor, x.__name__) or has_rule(names.of_torch(x) or "")


def _member(kind: type, name: str) -> Any:
    return next((vars(each)[name] for each in kind.__mro__ if name in vars(each)), None)


class _Writer:
    """Each value that the walk reaches has a variable in the guard, such as `v3`."""

    def __init__(self, function: Any) -> None:
        self.lines: list[str] = []
        self.key: list[str] = []
        self.arrays: list[str] = []
        self.scope: dict[str, Any] = {}  # The guard's globals must keep none of the user's data.
        self.values: dict[str, Any] = {"v0": function}
        self.objects: dict[int, str] = {}  # Each object that has an identity has one variable.
        self.fetched: dict[str, str] = {}
        self.done: set[Hashable] = set()
        self.tensor_types = _from_torch("Tensor", "nn.Parameter")
        self.key_types = (bool, int, str, range, *_from_torch("dtype", "device", "Size"))

    def is_new(self, *task: Hashable) -> bool:
        is_new = task not in self.done
        self.done.add(task)
        return is_new

    def constant(self, value: Any) -> str:
        self.scope[name := f"c{len(self.scope)}"] = value
        return name

    def check(self, condition: str) -> None:
        if self.is_new(condition):
            self.lines.append(f"if not ({condition}): return None")

    def fetch(self, expression: str, value: Any) -> str:
        require(len(self.lines) < _MOST_LINES)
        if expression not in self.fetched:
            at = self.fetched[expression] = f"v{len(self.values)}"
            self.values[at] = value
            self.lines.append(f"{at} = {expression}")
        return self.fetched[expression]

    def class_of(self, kind: type) -> str:
        """A user's class may hold tensors, so the guard refers to it weakly."""
        is_lasting = kind.__flags__ & _IMMUTABLE or kind in self.tensor_types
        return self.constant(kind) if is_lasting else f"{self.constant(weakref.ref(kind))}()"

    def typed(self, at: str) -> Any:
        x = self.values[at]
        if self.is_new("type", at):
            self.check(f"type({at}) is {self.class_of(type(x))}")
        return x

    def unique(self, at: str) -> str:
        """The first variable that holds the same object."""
        first = self.objects.setdefault(id(self.typed(at)), at)
        if first != at:
            self.check(f"{at} is {first}")
        return first

    def check_classes(self, at: str) -> list[type]:
        """Returns the classes that need examining. A member that is added to one is noticed."""
        kinds = [x for x in type(self.typed(at)).__mro__[:-1] if id(x) not in _trusted]
        for kind in kinds:
            if not kind.__flags__ & _IMMUTABLE and self.is_new("class", id(kind)):
                self.check(f"len({self.class_of(kind)}.__dict__) == {len(vars(kind))}")
        return kinds

    def attribute(self, at: str, name: str) -> str:
        """Reading the attribute must run no code, other than PyTorch's search of a module."""
        x = self.values[at]
        kind = type(x)
        self.check_classes(at)
        require(any(kind.__getattribute__ is each.__getattribute__ for each in _PLAIN_CLASSES))
        if isinstance(x, type):
            self.check(f"{at} is {self.class_of(x)}")
        members = [_member(each, name) for each in (kind, x) if isinstance(each, type)]
        require(all(type(m) in _PLAIN_DESCRIPTORS or not hasattr(m, "__get__") for m in members))
        fallback = _member(kind, "__getattr__")
        if kind is ModuleType or fallback not in (None, *_from_torch("nn.Module.__getattr__")):
            require(name in vars(x))
        return self.fetch(f"{at}.{name}", getattr(x, name))

    def is_data(self, x: Any) -> bool:
        kinds = (float, tuple, list, dict, np.ndarray, *self.key_types, *self.tensor_types)
        return type(x) in kinds or id(type(x)) in _trusted or isinstance(x, np.generic)

    def follow(self, function: str, owner: str, read: Read) -> tuple[str, tuple[str, ...]]:
        """Follows a chain until it reaches data. Returns that, and the rest of the chain."""
        x, name = self.values[function], read.name
        if read.is_global and name in x.__globals__:
            at = self.fetch(f"{function}.__globals__[{name!r}]", x.__globals__[name])
        elif read.is_global:
            self.check(f"{name!r} not in {function}.__globals__")
            at = self.fetch(f"{function}.__builtins__[{name!r}]", x.__builtins__[name])
        elif name in x.__code__.co_freevars:
            cell = x.__code__.co_freevars.index(name)
            contents = x.__closure__[cell].cell_contents
            at = self.fetch(f"{function}.__closure__[{cell}].cell_contents", contents)
        else:
            at = owner
        rest = read.attributes
        while rest and not self.is_data(self.values[at]):
            at, rest = self.attribute(at, rest[0]), rest[1:]
        return at, rest

    def function(self, at: str, owner: str = "") -> None:
        """`owner` is the `self` of a method."""
        require(type(self.typed(at)) is FunctionType)
        at = self.unique(at)
        x = self.values[at]
        if not self.is_new("function", at, owner):
            return
        self.check(f"{at}.__code__ is {self.constant(x.__code__)}")
        require(not any(map(is_free_attribute, vars(x))))
        self.value(self.fetch(f"{at}.__defaults__", x.__defaults__))
        if x.__code__.co_kwonlyargcount:
            self.value(self.fetch(f"{at}.__kwdefaults__", x.__kwdefaults__))
        for read in reads_of(x.__code__, bool(owner)):
            found, rest = self.follow(at, owner, read)
            callee, after = self.follow(at, owner, read.callee) if read.callee else (at, ())
            is_wrapped = not after and (self.values[callee] is table or self.values[callee] is len)
            self.value(found, rest[0] in ("shape", "ndim", "dtype") if rest else is_wrapped)
            require(all(map(is_free_attribute, rest)))

    def called(self, at: str) -> None:
        """Guards an object that is called, and used in no other way."""
        x = self.typed(at)
        if type(x) in (FunctionType, MethodType, functools.partial) or self.is_data(x):
            self.value(at)
        else:
            self.check_classes(at)
            require(type(_member(type(x), "__call__")) is FunctionType)
            self.function(self.fetch(f"type({at}).__call__", type(x).__call__), at)

    def value(self, at: str, is_hidden: bool = False) -> None:
        """Guards a value that code may use in any way.

        Nothing tells when a NumPy array is read, so one must be hidden behind `table`.
        """
        x = self.values[at]
        kind = type(x)
        if not self.is_new("value", at, is_hidden):
            return
        if _is_pure(x) or any(x is t for t in self.tensor_types):
            self.check(f"{at} is {self.constant(x)}")
            return
        self.typed(at)
        if kind in self.key_types or (isinstance(x, np.dtype) and x.isbuiltin == 1):
            self.key.append(f"repr({at})" if kind is range else at)
        elif kind is float:
            self.key.append(f"{at} or {at}.hex()")  # The two zeros are equal, but act differently.
        elif _is_numpys(kind) and isinstance(x, np.integer | np.floating | np.bool_):
            self.key.append(f"{at}.tobytes()")
        elif kind is tuple or kind is list:
            self.check(f"len({at}) == {len(x)}")
            for place, item in enumerate(x):
                self.value(self.fetch(f"{at}[{place}]", item), is_hidden and kind is tuple)
        elif kind is dict:
            self.value(self.fetch(f"tuple({at}.items())", tuple(x.items())))
        elif kind is FunctionType:
            self.function(at)
        elif kind is MethodType:
            owner = self.unique(self.fetch(f"{at}.__self__", x.__self__))
            self.function(self.fetch(f"{at}.__func__", x.__func__), owner)
        else:
            require(is_hidden or kind is not np.ndarray)
            self.instance(self.unique(at))

    def instance(self, at: str) -> None:
        x = self.values[at]
        kind = type(x)
        if not self.is_new("instance", at):
            return
        require(not any(map(is_free_attribute, getattr(x, "__dict__", ()))))
        if kind is np.ndarray or kind in self.tensor_types:
            self.arrays.append(at)
            self.key += [f"{at}.dtype", f"{at}.shape", *[f"{at}.device"] * (kind is not np.ndarray)]
        elif kind is functools.partial:
            for name in ("func", "args", "keywords"):
                self.value(self.fetch(f"{at}.{name}", getattr(x, name)))
        elif id(kind) in _trusted:
            for name, member in vars(x).items():
                self.value(self.fetch(f"{at}.{name}", member), is_hidden=True)
        else:
            for each in self.check_classes(at):
                for name, member in vars(each).items():
                    is_special = name.startswith("__") and name not in _INERT_MEMBERS
                    is_code = callable(member) or isinstance(member, classmethod | property)
                    require(not is_free_attribute(name) and not (is_special and is_code))
            self.called(at)

    def finish(self) -> Guard:
        # Objects that were distinct must stay so, since each array is a table of its own.
        objects = list(self.objects.values())
        if len(objects) > 2:
            self.check(f"len({{{', '.join(f'id({at})' for at in objects)}}}) == {len(objects)}")
        elif len(objects) == 2:
            self.check(" is not ".join(objects))
        key, arrays = ("".join(f"{x}, " for x in parts) for parts in (self.key, self.arrays))
        body = "\n  ".join([*self.lines, f"return ({key}), ({arrays})"])
        source = f"def guard(v0):\n try:\n  {body}\n except Exception: return None"
        return FunctionType(_compiled(source), self.scope | {"__builtins__": __builtins__})


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    """The source holds only names from bytecode, so functions of one form share it."""
    return next(x for x in compile(source, "<guard>", "exec").co_consts if isinstance(x, CodeType))


def guard_for(function: Any) -> tuple[Guard, bool]:
    """A guard, and whether it is complete. One that is not tells functions of the same kind."""
    writer = _Writer(function)
    try:
        writer.called("v0")
    except (UnprovableError, AttributeError, KeyError, RuntimeError, TypeError, ValueError):
        # The others come from a name that is not bound yet, or from data that nests too deeply.
        writer.key, writer.arrays = [], []
        return writer.finish(), False
    return writer.finish(), True
