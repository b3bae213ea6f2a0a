"""A value with some of its elements replaced, which is how a change in place is traced."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rapt._errors import UnsupportedError
from rapt._trace.arithmetic import where
from rapt._trace.indexing import flat_place, gather, getitem
from rapt._trace.nodes import as_value
from rapt._trace.shapes import expand
from rapt._trace.tape import MAX_NODES, too_large
from rapt._trace.value import Index, Operand, Shape, Value, count_of, index_node, rule


def _indices(shape: Shape) -> list[Index]:
    if count_of(shape) > MAX_NODES:
        raise too_large()
    return list(np.ndindex(*map(int, shape)))


def _spread(like: Value, x: Operand, shape: Shape) -> Value:
    """As in an assignment, leading axes of size 1 are dropped."""
    value = as_value(like.tape, x, like.type_name)
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = value[0]
    return expand(value, shape)


@rule("copy", "fill")
def copy(input: Value, value: Operand | None = None, non_blocking: bool = False) -> Value:
    """Without `value`, this is NumPy's copy."""
    return input if value is None else _spread(input, value, input.shape)


rule("zero")(lambda input: copy(input, 0))


def with_part(whole: Value, select: Callable[[Value], Value], part: Value) -> Value:
    """`whole`, with `part` in place of the view that `select` takes of it."""
    # A view writes no node, so each element's number passes through it in place of one.
    places = select(
        Value.of(whole.tape, "int64", whole.shape, lambda at: int(flat_place(whole.shape, at)))
    )
    written = {places.node_at(at): at for at in _indices(part.shape)}
    if len(written) != count_of(part.shape):
        raise UnsupportedError(
            "a value is changed in place whose elements share memory; expected a clone of it"
        )

    def recipe(index: Index) -> int:
        flat = flat_place(whole.shape, index)
        if isinstance(flat, int):
            return part.node_at(written[flat]) if flat in written else whole.node_at(index)
        element = whole.element(index)
        for place, at in written.items():
            element = where(flat == place, part.element(at), element)
        return element.node

    return Value.of(whole.tape, whole.type_name, whole.shape, recipe)


def _put(whole: Value, select: Callable[[Value], Value], values: Operand, adds: bool) -> Value:
    """Does the work of `with_part` for places that depend on traced indices."""
    tape, shape = whole.tape, whole.shape
    numbers = Value.of(tape, "int64", shape, lambda at: index_node(tape, flat_place(shape, at)))
    places = select(numbers)
    spread = _spread(whole, values, places.shape)
    for at in _indices(places.shape):
        value = spread.element(at)
        whole = where(numbers == places.element(at), whole + value if adds else value, whole)
    return whole


@rule("setitem")
def _setitem(input: Value, index: Any, values: Operand, accumulate: bool = False) -> Value:
    mask = index[0] if type(index) is tuple and len(index) == 1 else index
    is_one_value = count_of(getattr(values, "shape", ())) == 1
    if isinstance(mask, Value) and mask.type_name == "bool" and is_one_value:
        value = _spread(input, values, ())
        chosen = mask[(..., *[None] * (input.ndim - mask.ndim))]
        return where(chosen, input + value if accumulate else value, input)
    return _put(input, lambda numbers: getitem(numbers, index), values, accumulate)


@rule("index_put")
def _index_put(input: Value, indices: Any, values: Value, accumulate: bool = False) -> Value:
    index = tuple(slice(None) if item is None else item for item in indices)
    return _setitem(input, index, values, accumulate)


def _scatter(name: str, adds: bool) -> None:
    @rule(name)
    def function(input: Value, dim: int, index: Value, src: Operand) -> Value:
        if isinstance(src, Value) and src.shape:
            src = src[tuple(slice(size) for size in index.shape)]
        return _put(input, lambda numbers: gather(numbers, dim, index), src, adds)


_scatter("scatter", False)
_scatter("scatter_add", True)
