"""What each of JAX's primitives writes to the tape.

A rule is given the type of the result, the primitive's parameters and the operands, which JAX has
already promoted. No index that a rule passes on is out of range, since JAX clamps them.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from rapt._errors import UnsupportedError
from rapt._trace.arithmetic import divide, is_float, maximum, minimum, trunc, where
from rapt._trace.indexing import rearranged
from rapt._trace.nodes import cast, constant
from rapt._trace.reductions import total
from rapt._trace.shapes import cat, reshape, stack
from rapt._trace.value import Index, Value, rule_for

Parameters = Mapping[str, Any]
Rule = Callable[..., Value]

RULES: dict[str, Rule] = {}

_ALIKE = """
    acos acosh add asin asinh atan atan2 atanh ceil cos cosh eq erf erfc exp exp2 expm1 floor ge gt
    le log log1p lt mul ne neg pow rsqrt sign sin sinh sqrt square sub tan tanh
"""
# Rapt's rules go by PyTorch's names.
_RENAMED = {
    "add_any": "add", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor",
    "not": "bitwise_not", "shift_left": "bitwise_left_shift", "is_finite": "isfinite",
    "logistic": "sigmoid", "max": "maximum", "min": "minimum", "rem": "fmod",
    "stop_gradient": "detach",
    # Every result is cast to its own type, which leaves nothing for these to do.
    "convert_element_type": "alias", "copy": "alias", "pvary": "alias",
}  # fmt: skip
_REDUCTIONS = {
    "reduce_sum": "sum", "reduce_prod": "prod", "reduce_max": "amax", "reduce_min": "amin",
    "reduce_and": "all", "reduce_or": "any",
}  # fmt: skip


def _rule(name: str) -> Callable[[Rule], Rule]:
    return lambda rule: RULES.setdefault(name, rule)


def _elementwise(name: str, _result: Any, _parameters: Parameters, *operands: Value) -> Value:
    value: Value = rule_for(name)(*operands)
    return value


def _reduction(name: str, _result: Any, parameters: Parameters, x: Value) -> Value:
    if name in ("all", "any") and x.type_name != "bool":
        raise UnsupportedError(f"a bitwise reduction is given {x.type_name}; expected bools")
    value: Value = rule_for(name)(x, tuple(parameters["axes"])) if parameters["axes"] else x
    return value


for _name, _own in {**{name: name for name in _ALIKE.split()}, **_RENAMED}.items():
    RULES[_name] = functools.partial(_elementwise, _own)
for _name, _own in _REDUCTIONS.items():
    RULES[_name] = functools.partial(_reduction, _own)

RULES["argmax"] = lambda _, parameters, x: x.argmax(*parameters["axes"])
RULES["argmin"] = lambda _, parameters, x: x.argmin(*parameters["axes"])
RULES["clamp"] = lambda _, _parameters, low, x, high: minimum(maximum(x, low), high)
RULES["concatenate"] = lambda _, parameters, *parts: cat(parts, parameters["dimension"])
RULES["integer_pow"] = lambda _, parameters, x: x ** parameters["y"]
RULES["select_n"] = lambda _, _parameters, which, *cases: select(which, *cases)
RULES["stack"] = lambda _, parameters, *parts: stack(parts, parameters["axis"])
RULES["transpose"] = lambda _, parameters, x: x.permute(*parameters["permutation"])


def select(which: Value, *cases: Value) -> Value:
    chosen = cases[0]
    for number, case in enumerate(cases[1:], 1):
        chosen = where(which if which.type_name == "bool" else which == number, case, chosen)
    return chosen


@_rule("lt_to")
def _sorts_before(_result: Any, _parameters: Parameters, a: Value, b: Value) -> Value:
    """In a total order NaN comes last. jnp.searchsorted has given each zero and NaN one sign."""
    return (a < b) | ((a == a) & (b != b)) if is_float(a) else a < b


RULES["le_to"] = lambda result, parameters, a, b: ~_sorts_before(result, parameters, b, a)


@_rule("abs")
def _abs(_result: Any, _parameters: Parameters, x: Value) -> Value:
    # In JAX the slope at 0 is 1. Adding 0 takes the sign off a negative zero.
    return where(x >= 0, x + 0, -x) if is_float(x) and not x.tape.is_mask else abs(x)


@_rule("div")
def _divide(_result: Any, _parameters: Parameters, a: Value, b: Value) -> Value:
    return divide(a, b, rounding_mode=None if is_float(a) else "trunc")


@_rule("round")
def _round(_result: Any, parameters: Parameters, x: Value) -> Value:
    if parameters["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return _elementwise("round", None, {}, x)
    return where(abs(x - trunc(x)) >= 0.5, trunc(x) + x.sign(), trunc(x))


@_rule("shift_right_arithmetic")
def _shift_signed(_result: Any, _parameters: Parameters, x: Value, by: Value) -> Value:
    signed = x.type_name.removeprefix("u")
    return cast(x, signed) >> cast(by, signed)


@_rule("shift_right_logical")
def _shift_unsigned(_result: Any, _parameters: Parameters, x: Value, by: Value) -> Value:
    if x.type_name == "int64":
        return where(by == 0, x, ((x >> 1) & (2**63 - 1)) >> (by - 1))
    unsigned = "u" + x.type_name.removeprefix("u")
    return cast(x, unsigned) >> cast(by, unsigned)


def _placed(axes: Sequence[int], index: Index) -> dict[int, Any]:
    return dict(zip(axes, index, strict=True))


def _without(rank: int, *axes: int) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]


@_rule("broadcast_in_dim")
def _broadcast(result: Any, parameters: Parameters, x: Value) -> Value:
    sources = [*zip(parameters["broadcast_dimensions"], x.shape, strict=True)]
    return rearranged(x, result.shape, lambda at: tuple(0 if n == 1 else at[a] for a, n in sources))


@_rule("squeeze")
def _squeeze(result: Any, parameters: Parameters, x: Value) -> Value:
    kept = _without(x.ndim, *parameters["dimensions"])
    return rearranged(
        x, result.shape, lambda at: tuple(_placed(kept, at).get(a, 0) for a in range(x.ndim))
    )


@_rule("reshape")
def _reshape(result: Any, parameters: Parameters, x: Value) -> Value:
    order = parameters["dimensions"]
    return reshape(x.permute(*order) if order else x, result.shape)


@_rule("rev")
def _reverse(_result: Any, parameters: Parameters, x: Value) -> Value:
    steps = [-1 if axis in parameters["dimensions"] else None for axis in range(x.ndim)]
    return x[tuple(slice(None, None, step) for step in steps)]


@_rule("slice")
def _slice(_result: Any, parameters: Parameters, x: Value) -> Value:
    steps = parameters["strides"] or (1,) * x.ndim
    return x[tuple(map(slice, parameters["start_indices"], parameters["limit_indices"], steps))]


def _clamped(start: Value, last: int) -> int | Value:
    return minimum(maximum(cast(start, "int64"), 0), last) if last else 0


def _moved(start: int | Value, offset: int | Value) -> int | Value:
    """Adding a constant 0 would only be work for the kernels."""
    if isinstance(start, int) and start == 0:
        return offset
    return start if isinstance(offset, int) and offset == 0 else start + offset


@_rule("dynamic_slice")
def _dynamic_slice(result: Any, _parameters: Parameters, x: Value, *starts: Value) -> Value:
    lasts = [whole - part for whole, part in zip(x.shape, result.shape, strict=True)]
    corner = [*map(_clamped, starts, lasts)]
    return rearranged(x, result.shape, lambda at: tuple(map(_moved, corner, at)))


@_rule("gather")
def _gather(result: Any, parameters: Parameters, x: Value, indices: Value) -> Value:
    axes, sizes = parameters["dimension_numbers"], parameters["slice_sizes"]
    batch_axes = _without(result.ndim, *axes.offset_dims)
    sliced_axes = _without(x.ndim, *axes.collapsed_slice_dims, *axes.operand_batching_dims)
    fills = parameters["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP

    def recipe(at: Index) -> int:
        batch = tuple(at[axis] for axis in batch_axes)
        source = dict.fromkeys(range(x.ndim), 0) | _placed(
            (*sliced_axes, *axes.operand_batching_dims),
            (
                *(at[a] for a in axes.offset_dims),
                *(batch[a] for a in axes.start_indices_batching_dims),
            ),
        )
        is_inside = constant(x.tape, True, "bool")
        for n, axis in enumerate(axes.start_index_map):
            start = cast(indices.element((*batch, n)), "int64")
            last = x.shape[axis] - sizes[axis]
            source[axis] = _moved(_clamped(start, last), source[axis])
            is_inside = is_inside & (start >= 0) & (start <= last)
        element = x.element(tuple(source.values()))
        if not fills:
            return element.node
        filling = constant(x.tape, np.asarray(parameters["fill_value"]).item(), x.type_name)
        return where(is_inside, element, filling).node

    return Value.of(x.tape, x.type_name, result.shape, recipe)


@_rule("dot_general")
def _dot(result: Any, parameters: Parameters, a: Value, b: Value) -> Value:
    (a_summed, b_summed), (a_batch, b_batch) = parameters["dimension_numbers"]
    a_free = _without(a.ndim, *a_summed, *a_batch)
    b_free = _without(b.ndim, *b_summed, *b_batch)
    terms = (*result.shape, *(a.shape[axis] for axis in a_summed))
    summed = range(result.ndim, len(terms))

    def spread(x: Value, batch: Any, free: list[int], first_free: int, own_summed: Any) -> Value:
        """The operand, with the axes of the result and then those that are summed."""
        places = (*range(len(batch)), *range(first_free, first_free + len(free)), *summed)
        source = _placed((*batch, *free, *own_summed), places)
        wide = cast(x, result.dtype.name)
        return rearranged(wide, terms, lambda at: tuple(at[source[n]] for n in range(x.ndim)))

    left = spread(a, a_batch, a_free, len(a_batch), a_summed)
    products = left * spread(b, b_batch, b_free, len(a_batch) + len(a_free), b_summed)
    return total(products, tuple(summed)) if summed else products
