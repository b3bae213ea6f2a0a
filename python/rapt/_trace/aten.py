"""The operators in which PyTorch's decompositions end, other than those that users spell alike.

They take the arguments of ATen's schemas. Their names have a prefix, since several mean something
else in NumPy.
"""

from typing import Any

import numpy as np

from rapt._trace import dtypes
from rapt._trace.arithmetic import clamp, where
from rapt._trace.formulas import sqrt
from rapt._trace.indexing import along, axis_of, flat_place, gather, getitem, pick, rearranged
from rapt._trace.nodes import cast, constant
from rapt._trace.reductions import Chosen, Dim, total, vector_norm
from rapt._trace.shapes import axes_of, reshape
from rapt._trace.tape import Tape
from rapt._trace.value import Index, Shape, Value, count_of, read_of, rule


@rule("literal")
def _literal(tape: Tape, tensor: Any) -> Value:
    """A tensor that a decomposition has made. Only a traced index makes it a table."""
    type_name, shape = dtypes.name_of(tensor.dtype), tuple(tensor.shape)
    array = np.array(tensor.tolist(), dtypes.COMPUTED_IN[type_name]).reshape(shape)

    def recipe(index: Index) -> int:
        if any(isinstance(at, Value) for at in index):
            return read_of(tape, array).node_at(index)
        return constant(tape, array.item(int(flat_place(shape, index))), type_name).node

    return Value.of(tape, type_name, shape, recipe)


@rule("aten._to_copy")
def _to_copy(input: Value, dtype: Any = None) -> Value:
    return input if dtype is None else cast(input, dtypes.name_of(dtype))


rule("aten._unsafe_view")(reshape)
rule("aten.embedding")(lambda weight, indices, *rest: indices.embedding(weight, *_padding(*rest)))


def _padding(padding_idx: int = -1, *flags: bool) -> tuple[Any, ...]:
    """The same arguments in the order of torch.nn.functional."""
    return (None if padding_idx == -1 else padding_idx, None, 2.0, *flags)


@rule("aten.slice")
def _slice(input: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Value:
    return along(input, dim, slice(start, end, step))


@rule("aten.as_strided")
def _as_strided(input: Value, size: Shape, stride: Shape, storage_offset: Any = None) -> Value:
    """Every stand-in tells a decomposition that it is contiguous, and starts its memory."""

    def source(index: Index) -> Index:
        steps = zip(size, index, stride, strict=True)
        return (sum((pick(range(n), at) * step for n, at, step in steps), storage_offset or 0),)

    return rearranged(reshape(input, -1), tuple(size), source)


@rule("aten.flip")
def _flip(input: Value, dims: Shape) -> Value:
    axes = axes_of(tuple(dims), input.ndim) if dims else []
    return getitem(
        input, tuple(slice(None, None, -1 if a in axes else 1) for a in range(input.ndim))
    )


@rule("aten.constant_pad_nd")
def _pad(input: Value, pad: Shape, value: float = 0) -> Value:
    for last, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        size = input.shape[-1 - last]
        count = size + before + after
        places = _counting(input.tape, count) - before
        is_inside = ((places >= 0) & (places < size))[(..., *[None] * last)]
        inside = along(input, -1 - last, clamp(places, 0, size - 1))
        input = where(is_inside, inside, constant(input.tape, value, input.type_name))
    return input


def _counting(tape: Tape, count: int) -> Value:
    def recipe(index: Index) -> int:
        at = pick(range(count), index[0])
        return (at if isinstance(at, Value) else constant(tape, at, "int64")).node

    return Value.of(tape, "int64", (count,), recipe)


@rule("aten.var")
def _var(input: Value, dim: Dim = None, *, correction: Any = None, keepdim: bool = False) -> Value:
    x = cast(input, dtypes.COMPUTED_IN[input.type_name])
    count = count_of(tuple(x.shape[axis] for axis in axes_of(dim, x.ndim)))
    squares = total((x - x.mean(dim, True)) ** 2, dim, keepdim)
    return cast(
        squares / max(count - (1 if correction is None else correction), 0), input.type_name
    )


@rule("aten.std")
def _std(input: Value, *args: Any, **kwargs: Any) -> Value:
    """The gradient at 0 is 0, which PyTorch's decomposition loses."""
    variance = _var(cast(input, dtypes.COMPUTED_IN[input.type_name]), *args, **kwargs)
    return cast(where(variance == 0, 0.0, sqrt(variance)), input.type_name)


rule("aten.std_mean")(
    lambda input, dim=None, *, correction=None, keepdim=False: (
        _std(input, dim, correction=correction, keepdim=keepdim),
        input.mean(dim, keepdim),
    )
)


@rule("aten._cdist_forward")
def _cdist(x1: Value, x2: Value, p: float, compute_mode: Any) -> Value:
    return vector_norm(x1[..., :, None, :] - x2[..., None, :, :], p, -1)


@rule("aten.sort")
def _sort(input: Value, dim: int = -1, descending: bool = False, stable: Any = None) -> Chosen:
    """Each element's rank is the count of those that go before it. NaN is the largest."""
    if not input.shape:
        return Chosen(input, constant(input.tape, 0, "int64"))
    x = input.transpose(axis_of(dim, input.ndim), -1)
    places = _counting(x.tape, x.shape[-1])
    own, other = x[..., :, None], x[..., None, :]
    low, high = (own, other) if descending else (other, own)
    is_before = (low < high) | ((high != high) & (low == low))
    is_tied = (low == high) | ((high != high) & (low != low))
    ranks = total(is_before | (is_tied & (places < places[:, None])), -1)
    indices = total(where(ranks[..., None, :] == places[:, None], places, 0), -1)
    return Chosen(gather(x, -1, indices).transpose(dim, -1), indices.transpose(dim, -1))


@rule("aten.topk")
def _topk(input: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Chosen:
    values, indices = _sort(input, dim, largest)
    return Chosen(along(values, dim, slice(k)), along(indices, dim, slice(k)))
