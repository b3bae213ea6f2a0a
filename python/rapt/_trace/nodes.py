"""Writes the expression's own operations, with PyTorch's broadcasting and type promotion."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from rapt._errors import ArgumentError, ArgumentTypeError
from rapt._trace import dtypes
from rapt._trace.dtypes import CATEGORY, COMPUTED_IN, FLOAT, INTEGER, PROMOTED
from rapt._trace.tape import Tape
from rapt._trace.value import Index, Operand, Shape, Value

_NODE = operator.attrgetter("node")


def broadcast(shapes: Sequence[Shape]) -> Shape:
    sizes = [1] * max(len(shape) for shape in shapes)
    for shape in shapes:
        for axis, size in enumerate(shape, len(sizes) - len(shape)):
            if sizes[axis] == 1:
                sizes[axis] = size
            elif size != 1 and size != sizes[axis]:
                listed = " and ".join(str(shape) for shape in shapes)
                raise ArgumentError(f"values have shapes {listed}; expected shapes that broadcast")
    return tuple(sizes)


def broadcast_index(index: Index, shape: Shape, own: Shape) -> Index:
    """Where an operand of shape `own` is read, for the element at `index` of a result."""
    skipped = len(shape) - len(own)
    axes = zip(index[skipped:], shape[skipped:], own, strict=True)
    return tuple([at if size == own_size else 0 for at, size, own_size in axes])


def elementwise(
    type_name: str, write: Callable[[tuple[int, ...]], int], operands: Sequence[Value]
) -> Value:
    """`write` makes an element's node from those of the operands."""
    shape = broadcast([x.shape for x in operands])

    def recipe(index: Index) -> int:
        return write(tuple([x.node_at(broadcast_index(index, shape, x.shape)) for x in operands]))

    return Value.of(operands[0].tape, type_name, shape, recipe)


def apply(words: str, type_name: str, *operands: Value) -> Value:
    """An operation whose result needs no rounding or wrapping."""
    first, last = operands[0], operands[-1]
    tape = first.tape
    # A comprehension would take a fifth of the time of most operations.
    nodes = (first.node, last.node) if len(operands) == 2 else tuple(map(_NODE, operands))
    if -1 not in nodes:
        return Value(tape, type_name, tape.add(words, nodes))
    return elementwise(type_name, functools.partial(tape.add, words), operands)


def compute(words: str, type_name: str, *operands: Value) -> Value:
    """An operation that is computed in the wide type, and then held to `type_name`."""
    result = apply(words, type_name, *operands)
    is_wide = COMPUTED_IN[type_name] == type_name
    return result if is_wide else apply(f"convert {type_name}", type_name, result)


def constant(tape: Tape, number: bool | int | float, type_name: str) -> Value:
    category = CATEGORY[type_name]
    if isinstance(number, int) and not -(2**63) <= number < 2**63:
        raise ArgumentError(f"a constant is {number}; expected an integer of at most 64 bits")
    if category == FLOAT or isinstance(number, float):
        return cast(Value(tape, "float64", tape.real(number)), type_name)
    if category == INTEGER:
        held = int(number) if type_name == "int64" else dtypes.wrap(number, type_name)
        return Value(tape, type_name, tape.add(f"int {held}"))
    return Value(tape, type_name, tape.add(f"bool {int(number != 0)}"))


def cast(x: Value, type_name: str) -> Value:
    source = x.type_name
    if source == type_name and not x.is_weak:
        return x
    if COMPUTED_IN[source] == COMPUTED_IN[type_name] and PROMOTED[source, type_name] == type_name:
        return Value.of(x.tape, type_name, x.shape, x.node_at)
    if type_name in dtypes.HALVES and COMPUTED_IN[source] != "float32":
        x = cast(x, "float32")  # PyTorch rounds twice.
    return apply(f"convert {type_name}", type_name, x)


def as_value(tape: Tape, x: Operand, type_name: str) -> Value:
    return cast(x, type_name) if isinstance(x, Value) else constant(tape, x, type_name)


def _rank_and_type(x: Any) -> tuple[int, str]:
    """A value with axes outranks a scalar, and that a Python number."""
    kind = type(x)
    if kind is Value:
        if not x.is_weak:
            return (2 if x.shape else 1), x.type_name
        kind = (bool, int, float)[CATEGORY[x.type_name]]
    if kind is int:
        return 0, "int64"
    if kind is float:
        return 0, dtypes.default_float()
    if kind is bool:
        return 0, "bool"
    raise ArgumentTypeError(
        f"an operand is of type {kind.__name__}; expected a number, a tensor or a NumPy array"
    )


def result_type(*operands: Any) -> str:
    """An operand of a lower rank counts only if it is of a higher category."""
    by_rank = ["", "", ""]
    for x in operands:
        rank, name = _rank_and_type(x)
        by_rank[rank] = PROMOTED[by_rank[rank], name] if by_rank[rank] else name
    result = ""
    for name in reversed(by_rank):
        if name and (not result or CATEGORY[name] > CATEGORY[result]):
            result = name
    return result


def float_type(type_name: str) -> str:
    return type_name if CATEGORY[type_name] == FLOAT else dtypes.default_float()


def pair(a: Operand, b: Operand, type_name: str | None = None) -> tuple[Value, Value]:
    """Casts both operands to `type_name`, or else to their promoted type. One must be a Value."""
    if isinstance(a, Value) and type_name is None and not a.is_weak:
        # Most operations are of these forms.
        if isinstance(b, Value):
            if a.type_name == b.type_name and not b.is_weak:
                return a, b
            if not (a.shape or b.shape or b.is_weak):
                promoted = PROMOTED[a.type_name, b.type_name]
                return cast(a, promoted), cast(b, promoted)
        elif type(b) is int and a.type_name != "bool":
            return a, constant(a.tape, b, a.type_name)
    tape = a.tape if isinstance(a, Value) else b.tape  # type: ignore[union-attr]
    promoted = result_type(a, b)
    return as_value(tape, a, type_name or promoted), as_value(tape, b, type_name or promoted)
