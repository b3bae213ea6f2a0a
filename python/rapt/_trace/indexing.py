"""Indexing, which is how a function reads its tables."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rapt._errors import ArgumentTypeError, TableIndexError, UnsupportedError
from rapt._trace.arithmetic import detach, where
from rapt._trace.dtypes import CATEGORY, INTEGER
from rapt._trace.nodes import broadcast, broadcast_index, cast
from rapt._trace.refusals import UntraceableError
from rapt._trace.tape import Tape
from rapt._trace.value import Holder, Index, Shape, Value, read_of, rule


def pick(places: range, at: int | Value) -> int | Value:
    """`places[at]`, for an axis that is not a table's own, and so is checked by no other read."""
    if isinstance(at, Value):
        array = np.arange(places.start, places.stop, places.step, dtype=np.int64)
        return read_of(at.tape, array, identity=(places,)).element((at,))
    if not -len(places) <= at < len(places):
        raise TableIndexError(f"index {at} is out of range for an axis of size {len(places)}")
    return places[at]


def flat_place(shape: Shape, index: Index) -> int | Value:
    """An element's number, counted in the order of rows."""
    flat: int | Value = 0
    for size, at in zip(shape, index, strict=True):
        flat = flat * size + pick(range(size), at)
    return flat


def repeated(element: Value, size: int, at: int | Value) -> Value:
    """Entry `at` of an axis that holds `element` throughout. It is faulty if the index is."""
    place = pick(range(size), at)
    return where(place >= 0, element, element) if isinstance(place, Value) else element


def rearranged(x: Value, shape: Shape, source: Callable[[Index], Index]) -> Value:
    """`source` gives the index in `x` of each element of the result."""
    return Value.of(x.tape, x.type_name, shape, lambda index: x.node_at(source(index)))


def _checked(tape: Tape, item: Any) -> Any:
    if isinstance(item, tuple) and all(type(at) is int for at in item):
        return read_of(tape, np.array(item, np.int64), identity=("list", *item))
    if isinstance(item, Value):
        if item.type_name == "bool":
            raise UntraceableError(
                "an index is bool, so the result's length would vary; expected an integer. "
                "Choose with where, or convert it with .long()"
            )
        if CATEGORY[item.type_name] != INTEGER:
            raise ArgumentTypeError(
                f"an index is {item.type_name}; expected an integer. Convert it with .long()"
            )
        return cast(item, "int64")
    if isinstance(item, slice):
        if any(isinstance(end, (Value, Holder)) for end in (item.start, item.stop, item.step)):
            raise UnsupportedError(
                "a slice has a traced end, so its length would vary; expected constant ends, "
                "or an index such as start + torch.arange(length)"
            )
        return item
    if item is None or item is ... or type(item) is int:
        return item
    raise UntraceableError(
        f"an index is of type {type(item).__name__}; "
        "expected integers, slices, None, ... or a list of plain integers"
    )


def _is_scalar(item: Any) -> bool:
    return type(item) is int or (type(item) is Value and not item.shape)


def _spelled_out(items: list[Any], shape: Shape) -> list[Any]:
    """Adds a slice for each axis that the index leaves alone."""
    spare = len(shape) - sum(item is not None and item is not ... for item in items)
    gaps = [place for place, item in enumerate(items) if item is ...]
    if spare < 0 or len(gaps) > 1:
        raise TableIndexError(
            f"an array of shape {shape} is given {len(items)} indices; "
            f"expected at most {len(shape)}"
        )
    gap = gaps[0] if gaps else len(items)
    return [*items[:gap], *[slice(None)] * spare, *items[gap + 1 :]]


def _places(part: slice, size: int) -> range:
    """Under torch.compile a size may be symbolic, and is left so where the slice ends before it."""
    is_inside = part.stop is not None and (part.start or 0) >= 0 and 0 <= part.stop <= size
    return range(part.stop if is_inside and (part.step or 1) > 0 else size)[part]


def _place_of_vectors(items: list[Any]) -> int:
    """Axes that come from indices take their place if they are adjacent, and else go first."""
    kept = [item for item in items if not _is_scalar(item)]
    places = [place for place, item in enumerate(kept) if isinstance(item, Value)]
    return places[0] if places and places[-1] - places[0] + 1 == len(places) else 0


@rule("getitem")
def getitem(input: Value, index: Any) -> Value:
    items = [_checked(input.tape, item) for item in (index if type(index) is tuple else (index,))]
    if len(items) == len(input.shape) and all(map(_is_scalar, items)):
        return input.element(tuple(items))

    items = _spelled_out(items, input.shape)
    axes = iter(input.shape)
    sizes = []
    for place, item in enumerate(items):
        size = 1 if item is None else next(axes)
        if isinstance(item, slice) and item != slice(None):
            items[place] = _places(item, size)
            sizes.append(len(items[place]))
        elif item is None or isinstance(item, slice):
            sizes.append(size)
    shared = broadcast([(), *(item.shape for item in items if isinstance(item, Value))])
    start = _place_of_vectors(items)
    end = start + len(shared)

    def recipe(index: Index) -> int:
        rest = iter(index[:start] + index[end:])
        found: list[int | Value] = []
        on_new_axes = []
        for item in items:
            if item is None:
                on_new_axes.append(next(rest))
            elif isinstance(item, Value):
                found.append(item.element(broadcast_index(index[start:end], shared, item.shape)))
            elif isinstance(item, int):
                found.append(item)
            else:
                found.append(pick(item, next(rest)) if isinstance(item, range) else next(rest))
        element = input.element(tuple(found))
        for at in on_new_axes:
            element = repeated(element, 1, at)
        return element.node

    return Value.of(input.tape, input.type_name, (*sizes[:start], *shared, *sizes[start:]), recipe)


def axis_of(dim: int, rank: int) -> int:
    """As in PyTorch, a scalar takes 0 and -1."""
    if type(dim) is not int or not -max(rank, 1) <= dim < max(rank, 1):
        raise TableIndexError(f"dim is {dim}; expected one of the {rank} axes of the value")
    return dim % max(rank, 1)


def along(x: Value, dim: int, item: Any) -> Value:
    return getitem(x, (*[slice(None)] * axis_of(dim, x.ndim), item))


rule("select")(lambda input, dim, index: along(input, dim, index))
rule("index_select")(lambda input, dim, index: along(input, dim, index.reshape(-1)))
rule("index")(lambda input, indices: input[tuple(slice(None) if i is None else i for i in indices)])


@rule("take")
def _take(input: Value, index: Any, dim: int | None = None) -> Value:
    return getitem(input.flatten(), index) if dim is None else along(input, dim, index)


@rule("unbind")
def unbind(input: Value, dim: int = 0) -> tuple[Value, ...]:
    return tuple(along(input, dim, at) for at in range(input.shape[axis_of(dim, input.ndim)]))


@rule("gather")
def gather(input: Value, dim: int, index: Value) -> Value:
    axis, places = axis_of(dim, input.ndim), _checked(input.tape, index)
    if not places.shape:
        return getitem(input.reshape(-1), places)

    def source(at: Index) -> Index:
        inside = [pick(range(size), each) for size, each in zip(places.shape, at, strict=True)]
        return (*inside[:axis], places.element(at), *inside[axis + 1 :])

    if places.ndim != input.ndim:
        raise TableIndexError(f"gather's index has {places.ndim} axes; expected {input.ndim}")
    return rearranged(input, places.shape, source)


@rule("embedding")
def _embedding(
    input: Value,
    weight: Value,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value:
    if max_norm is not None or scale_grad_by_freq or sparse:
        raise UnsupportedError(
            "an embedding has max_norm, scale_grad_by_freq or sparse; expected a plain one"
        )
    rows = getitem(weight, input)
    if padding_idx is None:
        return rows
    return where((input == padding_idx % weight.shape[0])[..., None], detach(rows), rows)
