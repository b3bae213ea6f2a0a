"""Making, joining and reshaping small vectors."""

import functools
from collections.abc import Sequence
from typing import Any

from rapt._errors import ArgumentError, UnsupportedError
from rapt._trace import dtypes
from rapt._trace.arithmetic import detach, where
from rapt._trace.indexing import axis_of, flat_place, getitem, pick, rearranged, repeated, unbind
from rapt._trace.nodes import as_value, broadcast, broadcast_index, cast, constant, result_type
from rapt._trace.refusals import NoRuleError
from rapt._trace.value import Index, Operand, Shape, Value, count_of, rule, tape_of

rule("dim")(lambda input: input.ndim)
rule("numel")(lambda input: count_of(input.shape))
rule("size")(lambda input, dim=None: input.shape if dim is None else input.shape[dim])


def _sizes(given: Sequence[Any]) -> Shape:
    """Sizes come one by one, or in one sequence."""
    sizes = given[0] if len(given) == 1 and isinstance(given[0], tuple) else given
    return tuple(int(size) for size in sizes)


@rule("expand", "broadcast_to")
def expand(input: Value, *size: Any) -> Value:
    sizes = _sizes(size)
    added = len(sizes) - input.ndim
    shape = tuple(
        input.shape[axis - added] if n == -1 and axis >= added else n
        for axis, n in enumerate(sizes)
    )
    if broadcast([shape, input.shape]) != shape:
        raise ArgumentError(f"a value of shape {input.shape} cannot be expanded to {sizes}")

    def recipe(index: Index) -> int:
        element = input.element(broadcast_index(index, shape, input.shape))
        for at, size, own_size in zip(index, shape, (0,) * added + input.shape, strict=True):
            if size != own_size:
                element = repeated(element, size, at)
        return element.node

    return Value.of(input.tape, input.type_name, shape, recipe)


@rule("reshape", "view")
def reshape(input: Value, *size: Any) -> Value:
    if size and type(size[0]).__name__ == "dtype":
        raise UnsupportedError("view is given a type; expected a shape. Use .to(dtype) to convert")
    sizes, count = _sizes(size), count_of(input.shape)
    known = count_of(tuple(n for n in sizes if n != -1))
    shape = tuple(count // max(known, 1) if n == -1 else n for n in sizes)
    if count_of(shape) != count or sizes.count(-1) > 1:
        raise ArgumentError(f"a value of shape {input.shape} cannot be reshaped to {sizes}")
    if shape == input.shape:
        return input

    def source(index: Index) -> Index:
        flat = flat_place(shape, index)
        found = []
        for n in reversed(input.shape):
            found.append(flat % int(n))
            flat = flat // int(n)
        return tuple(reversed(found))

    return rearranged(input, shape, source)


@rule("flatten", "ravel")
def _flatten(input: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    start, end = axis_of(start_dim, input.ndim), axis_of(end_dim, input.ndim) + 1
    shape = input.shape
    return reshape(input, *shape[:start], count_of(shape[start:end]), *shape[end:])


rule("expand_as")(lambda input, other: expand(input, other.shape))
rule("view_as", "reshape_as")(lambda input, other: reshape(input, other.shape))


@rule("unsqueeze")
def unsqueeze(input: Value, dim: int) -> Value:
    return getitem(input, (*[slice(None)] * axis_of(dim, input.ndim + 1), None))


def axes_of(dim: int | Shape | None, rank: int) -> list[int]:
    if dim is None or dim == ():
        return list(range(rank))
    dims = dim if isinstance(dim, tuple) else (dim,)
    return sorted({axis_of(each, rank) for each in dims})[:rank]


@rule("squeeze")
def _squeeze(input: Value, dim: int | Shape | None = None) -> Value:
    axes = axes_of(dim, input.ndim)
    return input[
        tuple(0 if a in axes and n == 1 else slice(None) for a, n in enumerate(input.shape))
    ]


@rule("permute")
def _permute(input: Value, *dims: Any) -> Value:
    order = [axis_of(dim, input.ndim) for dim in _sizes(dims)] or list(range(input.ndim))[::-1]
    if sorted(order) != list(range(input.ndim)):
        raise ArgumentError(f"permute is given {dims}; expected each of {input.ndim} axes once")
    shape = tuple(input.shape[axis] for axis in order)
    return rearranged(input, shape, lambda at: tuple(at[order.index(a)] for a in range(len(at))))


@rule("transpose", "swapaxes")
def _transpose(input: Value, dim0: int, dim1: int) -> Value:
    first, second = axis_of(dim0, input.ndim), axis_of(dim1, input.ndim)
    swap = {first: second, second: first}
    return _permute(input, *(swap.get(axis, axis) for axis in range(input.ndim)))


rule("t")(lambda input: _permute(input))


@rule("stack")
def stack(tensors: Sequence[Operand], dim: int = 0) -> Value:
    tape, type_name = tape_of(tensors), result_type(*tensors)
    parts = [as_value(tape, x, type_name) for x in tensors]
    shape = parts[0].shape
    if any(part.shape != shape for part in parts):
        raise ArgumentError(f"stack is given shapes {[x.shape for x in parts]}; expected one shape")
    axis = axis_of(dim, len(shape) + 1)

    def recipe(index: Index) -> int:
        at, rest = pick(range(len(parts)), index[axis]), index[:axis] + index[axis + 1 :]
        if isinstance(at, int):
            return parts[at].node_at(rest)
        chosen = parts[0].element(rest)
        for place, part in enumerate(parts[1:] or parts, len(parts) > 1):
            chosen = where(at == place, part.element(rest), chosen)
        return chosen.node

    return Value.of(tape, type_name, (*shape[:axis], len(parts), *shape[axis:]), recipe)


@rule("cat")
def cat(tensors: Sequence[Value], dim: int = 0) -> Value:
    if not all(isinstance(x, Value) and x.shape for x in tensors):
        raise ArgumentError("cat is given a scalar; expected vectors. Join scalars with stack")
    type_name = result_type(*tensors)
    # PyTorch joins an empty vector to anything.
    wide = [cast(x, type_name) for x in tensors if x.shape != (0,)]
    return stack([part for x in wide for part in unbind(x, dim)], dim)


def _full(like: Value, shape: Shape, number: Operand, dtype: Any) -> Value:
    type_name = like.type_name if dtype is None else dtypes.name_of(dtype)
    return expand(as_value(like.tape, number, type_name), shape)


@rule("new_full")
def _new_full(input: Value, size: Shape, fill_value: Operand, dtype: Any = None) -> Value:
    return _full(input, size, fill_value, dtype)


@rule("full_like")
def _full_like(input: Value, fill_value: Operand, dtype: Any = None) -> Value:
    return _full(input, input.shape, fill_value, dtype)


@rule("new_tensor")
def _new_tensor(input: Value, data: Any, dtype: Any = None) -> Value:
    if isinstance(data, tuple):
        return stack([_new_tensor(input, item, dtype) for item in data])
    return detach(_full(input, getattr(data, "shape", ()), data, dtype))


def _type_of_item(item: Any) -> str:
    """Unlike operands, the items of a list all count alike."""
    if not isinstance(item, tuple):
        return result_type(item)
    return functools.reduce(lambda a, b: dtypes.PROMOTED[a, b], map(_type_of_item, item))


@rule("tensor", "as_tensor", "asarray")
def _of_list(data: Any, dtype: Any = None) -> Value:
    if not isinstance(data, tuple):
        raise NoRuleError("a value is made of no list")
    like = constant(tape_of(data), 0, _type_of_item(data))
    return _new_tensor(like, data, dtype)


def _filled(word: str, number: int) -> None:
    @rule(f"new_{word}")
    def new(input: Value, *sizes: Any, size: Shape = (), dtype: Any = None) -> Value:
        return _full(input, _sizes(sizes) or size, number, dtype)

    rule(f"{word}_like")(lambda input, dtype=None: _full(input, input.shape, number, dtype))


_filled("zeros", 0)
_filled("ones", 1)
_filled("empty", 0)
