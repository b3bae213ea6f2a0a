"""The stand-in on which a function is called. It acts as a small tensor, and records its uses."""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np

from rapt._arrays import is_on_gpu, is_tensor
from rapt._errors import ArgumentError, ArgumentTypeError, UnsupportedError
from rapt._trace import dtypes, names
from rapt._trace.table import Table
from rapt._trace.tape import Tape

Rule = TypeVar("Rule", bound=Callable[..., Any])
Shape = tuple[int, ...]

_RULES: dict[str, Callable[..., Any]] = {}
_PLAIN = frozenset({bool, int, float, str, type(None)})


def rule(*known_as: str) -> Callable[[Rule], Rule]:
    """Registers what an operation does, under PyTorch's names for it."""

    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(known_as, function))
        return function

    return register


class _UnknownOperationError(UnsupportedError, AttributeError):
    """For hasattr, a missing method must be an AttributeError."""


def unknown(name: str) -> UnsupportedError:
    if name.endswith("_") and name[:-1] in _RULES:
        return _UnknownOperationError(
            f"{name} changes a tensor in place, which cannot be traced; "
            "expected a new value, as in x = x + y"
        )
    return _UnknownOperationError(
        f"{name} is not an operation that Rapt can trace; expected one of those in "
        "docs/functions.md. Write it with those, or compute it beforehand and read it from a table"
    )


def _not_known_yet(use: str, way_out: str) -> Callable[..., NoReturn]:
    def refuse(*_args: object, **_kwargs: object) -> NoReturn:
        raise ArgumentTypeError(
            f"a traced value is {use}, but it stands for every position at once. {way_out}"
        )

    return refuse


def _operator(name: str) -> Callable[..., Value]:
    def method(self: Value, *others: Any) -> Value:
        result: Value = call(self.tape, name, (self, *others))
        return result

    return method


def _reflected(name: str) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        result: Value = call(self.tape, name, (other, self))
        return result

    return method


def _augmented(name: str) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        result: Value = call(self.tape, name, (self, other))
        keeps_type = dtypes.CATEGORY[result.type_name] == dtypes.CATEGORY[self.type_name]
        return result.to(self) if keeps_type else result

    return method


def _arithmetic(name: str) -> tuple[Callable[..., Value], ...]:
    return _operator(name), _reflected(name), _augmented(name)


class Value:
    """A scalar is one node. Any other shape is a recipe for the node at an index.

    So a row of a table costs nothing until an element of it is used, however long it is.
    """

    __slots__ = ("_made", "_recipe", "is_weak", "node", "shape", "tape", "type_name")

    def __init__(self, tape: Tape, type_name: str, node: int) -> None:
        self.tape = tape
        self.type_name = type_name
        self.node = node
        self.shape: Shape = ()
        self.is_weak = False  # Whether it stands for a Python number, which yields in promotion.

    @staticmethod
    def of(tape: Tape, type_name: str, shape: Shape, recipe: Callable[[Index], int]) -> Value:
        if not shape:
            return Value(tape, type_name, recipe(()))
        value = Value(tape, type_name, -1)
        value.shape = shape
        value._recipe = recipe
        value._made = {}
        return value

    _recipe: Callable[[Index], int]
    _made: dict[Hashable, int]

    def node_at(self, index: Index) -> int:
        """The index has an entry for each axis, which may be negative or out of range."""
        if not self.shape:
            return self.node
        key = tuple([(at.node,) if isinstance(at, Value) else at for at in index])
        node = self._made.get(key)
        if node is None:
            node = self._made[key] = self._recipe(index)
        return node

    def element(self, index: Index) -> Value:
        return Value(self.tape, self.type_name, self.node_at(index))

    def read_from(self, array: Any, index: Any) -> Any:
        return call(self.tape, "getitem", (array, index))

    __add__, __radd__, __iadd__ = _arithmetic("add")
    __sub__, __rsub__, __isub__ = _arithmetic("sub")
    __mul__, __rmul__, __imul__ = _arithmetic("mul")
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic("div")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic("floor_divide")
    __mod__, __rmod__, __imod__ = _arithmetic("remainder")
    __pow__, __rpow__, __ipow__ = _arithmetic("pow")
    __and__, __rand__, __iand__ = _arithmetic("bitwise_and")
    __or__, __ror__, __ior__ = _arithmetic("bitwise_or")
    __xor__, __rxor__, __ixor__ = _arithmetic("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _arithmetic("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _arithmetic("bitwise_right_shift")
    __matmul__, __rmatmul__ = _operator("matmul"), _reflected("matmul")
    __divmod__, __rdivmod__ = _operator("divmod"), _reflected("divmod")
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")
    __eq__: Callable[..., Value] = _operator("eq")  # type: ignore[assignment]
    __ne__: Callable[..., Value] = _operator("ne")  # type: ignore[assignment]
    __neg__, __pos__ = _operator("neg"), _operator("positive")
    __abs__, __invert__ = _operator("abs"), _operator("bitwise_not")
    __round__, __trunc__ = _operator("round"), _operator("trunc")
    __floor__, __ceil__ = _operator("floor"), _operator("ceil")
    __getitem__ = _operator("getitem")

    __bool__ = _not_known_yet(
        "used as a Python bool, by if, and, or, not, in, min, max or a chain such as a < b < c",
        "Use &, | and ~ for logic, and torch.where, torch.minimum or torch.maximum to choose, "
        "or NumPy's functions of the same names",
    )
    __index__ = __hash__ = _not_known_yet(
        "used as a Python integer, such as an index into a list or a dict",
        "Put the entries in a tensor or in rapt.table(entries), and index that",
    )
    __int__ = __float__ = item = tolist = _not_known_yet(
        "turned into a Python number",
        "Use it as it is, with the functions of torch or NumPy in place of those of math, "
        "and .to(dtype) to change its type",
    )
    __array__ = numpy = _not_known_yet(
        "used to index a NumPy array, or turned into one",
        "Write rapt.table(array)[index] in place of array[index]",
    )
    __setitem__ = _not_known_yet("assigned to", "Use where to make a new value")

    def __len__(self) -> NoReturn:
        # PyTorch would take an index with a length for a tuple of indices, one for each axis.
        raise ArgumentTypeError(
            "a traced value is given to len or to torch.tensor; "
            "expected .shape[0] for its length, and stack to join it with others"
        )

    def __iter__(self) -> Iterator[Value]:
        if not self.shape:
            raise ArgumentTypeError("a traced scalar is iterated over; expected a vector")
        return (self[at] for at in range(self.shape[0]))

    def __repr__(self) -> str:
        return f"<traced {self.type_name} of shape {self.shape}>"

    @property
    def dtype(self) -> Any:
        return dtypes.public(self.type_name)

    @property
    def device(self) -> Any:
        torch = sys.modules.get("torch")
        return "cpu" if torch is None else torch.device(self.tape.device or "cpu")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in names.PROPERTIES:
            return call(self.tape, names.PROPERTIES[name], (self,))
        known_as = names.of_method(name)
        if known_as not in _RULES:
            raise unknown(name)
        return _Method(self, known_as)

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = names.of_torch(function)
        if name is None:
            from rapt._torch import custom

            return custom.call(function, args, kwargs or {})
        return call(tape_of(args, kwargs), name, args, kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if method != "__call__":
            raise unknown(f"{ufunc.__name__}.{method}")
        return call(self.tape, names.of_numpy(ufunc), args, kwargs)

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: Any) -> Any:
        name = names.of_numpy(function)
        if len(args) > (most := names.ORDERED_ALIKE.get(name, len(args))):
            raise UnsupportedError(
                f"{function.__name__} is given {len(args)} arguments by position; "
                f"expected keywords after the {'first' if most == 1 else 'second'}"
            )
        return call(self.tape, name, args, kwargs)


class _Method:
    __slots__ = ("_name", "_value")

    def __init__(self, value: Value, name: str) -> None:
        self._value, self._name = value, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call(self._value.tape, self._name, (self._value, *args), kwargs)

    def __eq__(self, _: object) -> NoReturn:
        """NumPy's `size` is a number. Compared with one, a method would give a constant."""
        raise ArgumentTypeError(
            f"{self._name} is a method, as in PyTorch, and is compared; expected a call of it"
        )


Index = tuple[int | Value, ...]
Operand = Value | bool | int | float


def _values_in(items: Any) -> Iterator[Value]:
    for item in items:
        if isinstance(item, Value):
            yield item
        elif isinstance(item, (tuple, list)):
            yield from _values_in(item)
        elif isinstance(item, slice):
            yield from _values_in((item.start, item.stop, item.step))


def tape_of(args: Sequence[Any], kwargs: Any = None) -> Tape:
    return next(_values_in((*args, *kwargs.values()) if kwargs else args)).tape


def index_node(tape: Tape, at: int | Value) -> int:
    return at.node if isinstance(at, Value) else tape.add(f"int {at}")


def read_of(tape: Tape, array: Any, identity: Hashable = None) -> Value:
    """A whole table."""
    type_name = dtypes.name_of(array.dtype)
    number = tape.table(array, identity)
    return Value.of(
        tape,
        type_name,
        tuple(array.shape),
        lambda index: tape.read(number, [index_node(tape, at) for at in index]),
    )


class Listed(tuple[Any, ...]):
    """What was a list. As an index, it differs from a tuple."""


def lift(tape: Tape, given: Any) -> Any:
    """An array becomes a Value and a number a plain one, in sequences too. All else stays."""
    kind = type(given)
    if kind is Value:
        if given.tape is not tape:
            raise ArgumentError(
                "a traced value has outlived the call that it was made in; "
                "expected a function that keeps none of its arguments"
            )
        return given
    if kind in _PLAIN:
        return given
    if isinstance(given, (tuple, list)):
        return (Listed if isinstance(given, list) else tuple)([lift(tape, item) for item in given])
    if is_tensor(given) or isinstance(given, np.ndarray):
        return read_of(tape, given)
    if kind is Table:
        return read_of(tape, given.array)
    if isinstance(given, np.generic):
        return given.item()
    if isinstance(given, (int, float)):
        return int(given) if isinstance(given, int) else float(given)
    if kind.__name__ in ("SymInt", "SymFloat", "SymBool"):
        from rapt._torch import custom

        return custom.run_time_number(tape, given)
    return read_of(tape, given) if is_on_gpu(given) else given


def _detached(x: Any) -> Any:
    if isinstance(x, tuple):
        return type(x)([_detached(item) for item in x])
    return _RULES["detach"](x) if isinstance(x, Value) and not x.is_weak else x


def call(tape: Tape, name: str, args: Sequence[Any], kwargs: Any = None) -> Any:
    """Every operation on a Value comes through here."""
    function = _RULES.get(name)
    if function is None:
        raise unknown(name)
    lifted = [x if type(x) is Value and x.tape is tape else lift(tape, x) for x in args]
    keywords = {key: lift(tape, x) for key, x in names.keywords(kwargs)} if kwargs else {}
    if tape.is_recording is not None and not tape.is_recording():
        lifted = [_detached(x) for x in lifted]
        keywords = {key: _detached(x) for key, x in keywords.items()}
    try:
        return function(*lifted, **keywords)
    except TypeError:
        signature = inspect.signature(function)
        try:
            signature.bind(*lifted, **keywords)
        except TypeError as mismatch:
            raise UnsupportedError(
                f"{name} cannot be traced with these arguments ({mismatch}); "
                f"expected {name}({', '.join(signature.parameters)})"
            ) from None
        raise


def count_of(shape: Shape) -> int:
    return int(math.prod(shape))
