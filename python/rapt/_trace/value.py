"""A value that a function computes. It never changes, and operations on it write to its tape."""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from rapt._arrays import is_on_gpu, is_tensor, is_tracer
from rapt._errors import ArgumentError, ArgumentTypeError
from rapt._trace import dtypes, names, refusals
from rapt._trace.refusals import NoRuleError, unknown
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


def rule_for(name: str) -> Callable[..., Any]:
    return _RULES[name]


def has_rule(name: str) -> bool:
    return name in _RULES


def _operator(name: str, is_reflected: bool = False) -> Callable[..., Value]:
    def method(self: Value, *others: Any) -> Value:
        result: Value = call(self.tape, name, (*others, self) if is_reflected else (self, *others))
        return result

    return method


def _arithmetic(name: str) -> tuple[Callable[..., Value], ...]:
    return _operator(name), _operator(name, True)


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
        self.is_weak = False  # A weak value yields in promotion, as a Python number does.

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

    __add__, __radd__ = _arithmetic("add")
    __sub__, __rsub__ = _arithmetic("sub")
    __mul__, __rmul__ = _arithmetic("mul")
    __truediv__, __rtruediv__ = _arithmetic("div")
    __floordiv__, __rfloordiv__ = _arithmetic("floor_divide")
    __mod__, __rmod__ = _arithmetic("remainder")
    __pow__, __rpow__ = _arithmetic("pow")
    __and__, __rand__ = _arithmetic("bitwise_and")
    __or__, __ror__ = _arithmetic("bitwise_or")
    __xor__, __rxor__ = _arithmetic("bitwise_xor")
    __lshift__, __rlshift__ = _arithmetic("bitwise_left_shift")
    __rshift__, __rrshift__ = _arithmetic("bitwise_right_shift")
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")
    __eq__: Callable[..., Value] = _operator("eq")  # type: ignore[assignment]
    __ne__: Callable[..., Value] = _operator("ne")  # type: ignore[assignment]
    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("bitwise_not")
    __getitem__ = _operator("getitem")
    __bool__ = refusals.as_bool
    __index__ = __hash__ = refusals.as_index
    __int__ = __float__ = refusals.as_number

    def __iter__(self) -> Iterator[Value]:
        if not self.shape:
            raise ArgumentTypeError("a traced scalar is iterated over; expected a vector")
        return (self[at] for at in range(self.shape[0]))

    def __repr__(self) -> str:
        return f"<traced {self.type_name} of shape {self.shape}>"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getattr__(self, name: str) -> Any:
        if name not in _RULES:
            raise unknown(name)
        return functools.partial(_operator(name), self)


class Holder:
    """Something through which a function sees a Value."""

    __slots__ = ()
    _cell: Any


_LIFTED = _PLAIN | {Value}
Index = tuple[int | Value, ...]
Operand = Value | bool | int | float


def _values_in(items: Any) -> Iterator[Value]:
    for item in items:
        if isinstance(item, Value):
            yield item
        elif isinstance(item, Holder):
            yield item._cell.value
        elif isinstance(item, (tuple, list)):
            yield from _values_in(item)
        elif isinstance(item, slice):
            yield from _values_in((item.start, item.stop, item.step))


def tape_of(args: Sequence[Any], kwargs: Any = None) -> Tape:
    for x in args:
        if isinstance(x, Holder):
            tape: Tape = x._cell.value.tape
            return tape
    return next(_values_in((*args, *kwargs.values()) if kwargs else args)).tape


def index_node(tape: Tape, at: int | Value) -> int:
    return at.node if isinstance(at, Value) else tape.add(f"int {at}")


def read_of(tape: Tape, array: Any, identity: Hashable = None) -> Value:
    """The value of a whole table."""
    type_name = dtypes.name_of(array.dtype)
    number = tape.table(array, identity)
    return Value.of(
        tape,
        type_name,
        tuple(array.shape),
        lambda index: tape.read(number, [index_node(tape, at) for at in index]),
    )


def read_at(tape: Tape, array: Any, index: Any) -> Value | None:
    """`array[index]` in a few steps, if that is one element and each index is a position."""
    nodes = []
    for item in index if type(index) is tuple else (index,):
        at = item._cell.value if isinstance(item, Holder) else None
        if at is None or at.type_name != "int64" or at.shape or at.tape is not tape:
            return None
        nodes.append(at.node)
    if isinstance(array, Holder) or tape.decomposing or array.ndim != len(nodes):
        return None
    return Value(tape, dtypes.name_of(array.dtype), tape.read(tape.table(array), nodes))


def read_symbol(tape: Tape, number: Any, identity: Hashable = None) -> Value:
    """A number that is symbolic to PyTorch's compiler, as a table that promotes like a number."""
    torch, device = sys.modules["torch"], tape.device or "cpu"
    if isinstance(number, (float, torch.SymFloat)):
        # A product is one of the few uses for which the compiler does not pin a float's value.
        tensor = torch.ones((), dtype=torch.float64, device=device) * number
    else:
        dtype = torch.bool if isinstance(number, (bool, torch.SymBool)) else torch.int64
        tensor = torch.full((), number, dtype=dtype, device=device)
    value = read_of(tape, tensor, identity)
    value.is_weak = True
    return value


class Listed(tuple[Any, ...]):
    """A list that has been lifted. As an index, a list differs from a tuple."""


def lift(tape: Tape, given: Any) -> Any:
    """An array becomes a Value and a number a plain one, in sequences too. All else stays."""
    kind = type(given)
    if kind in _PLAIN:
        return given
    if isinstance(given, Holder):
        given, kind = given._cell.value, Value
    if kind is Value:
        if given.tape is not tape:
            raise ArgumentError(
                "a traced value has outlived the call that it was made in; "
                "expected a function that keeps none of its arguments"
            )
        return given
    if isinstance(given, (tuple, list)):
        items = [lift(tape, item) for item in given]
        return Listed(items) if isinstance(given, (list, Listed)) else tuple(items)
    if is_tensor(given):
        # A decomposition is given no captured tensor, so any that it brings is its own constant.
        return _RULES["literal"](tape, given) if tape.decomposing else read_of(tape, given)
    if isinstance(given, np.ndarray) or is_tracer(given):
        return read_of(tape, given)
    if kind is Table:
        return read_of(tape, given.array)
    if isinstance(given, np.generic):
        return given.item()
    if isinstance(given, (int, float)):
        return int(given) if isinstance(given, int) else float(given)
    if kind.__name__ in ("SymInt", "SymFloat", "SymBool"):
        return read_symbol(tape, given)
    return read_of(tape, given) if not isinstance(given, type) and is_on_gpu(given) else given


def call(tape: Tape, name: str, args: Sequence[Any], kwargs: Any = None) -> Any:
    """Every operation on a Value comes through here."""
    function = _RULES.get(name)
    if function is None:
        raise unknown(name)
    lifted = [x if type(x) in _LIFTED else lift(tape, x) for x in args]
    keywords = {key: lift(tape, x) for key, x in names.keywords(kwargs)} if kwargs else {}
    try:
        return function(*lifted, **keywords)
    except TypeError:
        signature = inspect.signature(function)
        try:
            signature.bind(*lifted, **keywords)
        except TypeError as mismatch:
            raise NoRuleError(
                f"{name} cannot be traced with these arguments ({mismatch}); "
                f"expected {name}({', '.join(signature.parameters)})"
            ) from None
        raise


def count_of(shape: Shape) -> int:
    return int(math.prod(shape))
