"""Sums and other reductions over small vectors, which are unrolled."""

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from rapt._errors import ArgumentError, ArgumentTypeError, UnsupportedError
from rapt._trace import dtypes
from rapt._trace.arithmetic import detach, is_float, maximum, minimum, where
from rapt._trace.formulas import exp, log, sqrt
from rapt._trace.nodes import cast, constant, float_type, pair
from rapt._trace.refusals import NoRuleError, UntraceableError
from rapt._trace.shapes import axes_of, stack, unsqueeze
from rapt._trace.tape import MAX_NODES, too_large
from rapt._trace.value import Index, Operand, Shape, Value, count_of, rule, tape_of

Dim = int | Shape | None
Fold = Callable[[list[Value]], Value]


def _reduce(x: Value, dim: Dim, keepdim: bool, type_name: str, fold: Fold) -> Value:
    axes = axes_of(dim, x.ndim)
    lengths = tuple(int(x.shape[axis]) for axis in axes)
    if count_of(lengths) > MAX_NODES:
        raise too_large()
    kept = [axis for axis in range(x.ndim) if axis not in axes]

    def recipe(index: Index) -> int:
        place: dict[int, int | Value] = dict(zip(kept, index, strict=True))
        terms = []
        for inner in itertools.product(*map(range, lengths)):
            place.update(zip(axes, inner, strict=True))
            terms.append(x.element(tuple(place[axis] for axis in range(x.ndim))))
        return cast(fold(terms), type_name).node

    result = Value.of(x.tape, type_name, tuple(x.shape[axis] for axis in kept), recipe)
    return functools.reduce(unsqueeze, axes, result) if keepdim else result


def _accumulation(
    name: str, combine: Callable[[Any, Any], Any], empty: int
) -> Callable[..., Value]:
    @rule(name)
    def function(input: Value, dim: Dim = None, keepdim: bool = False, dtype: Any = None) -> Value:
        if name in ("any", "all"):
            type_name = "bool"
        elif dtype is None:
            type_name = input.type_name if is_float(input) else "int64"
        else:
            type_name = dtypes.name_of(dtype)
        x = cast(cast(input, type_name), dtypes.COMPUTED_IN[type_name])

        def fold(terms: list[Value]) -> Value:
            return functools.reduce(combine, terms or [constant(x.tape, empty, x.type_name)])

        return _reduce(x, dim, keepdim, type_name, fold)

    return function


total = _accumulation("sum", operator.add, 0)
_any = _accumulation("any", operator.or_, 0)
_accumulation("prod", operator.mul, 1)
_accumulation("all", operator.and_, 1)

rule("count_nonzero")(lambda input, dim=None: total(input != 0, dim))


@rule("mean")
def _mean(input: Value, dim: Dim = None, keepdim: bool = False, dtype: Any = None) -> Value:
    type_name = float_type(input.type_name if dtype is None else dtypes.name_of(dtype))
    count = count_of(tuple(input.shape[axis] for axis in axes_of(dim, input.ndim)))
    return cast(total(cast(input, dtypes.COMPUTED_IN[type_name]), dim, keepdim) / count, type_name)


class Chosen(NamedTuple):
    values: Value
    indices: Value

    def _compare(self, _: object) -> NoReturn:
        """NumPy's method gives the values alone, and a tuple would compare as a constant."""
        raise ArgumentTypeError(
            "max or min along an axis gives (values, indices), as in PyTorch, and that pair is "
            "compared; expected its .values, or amax or amin"
        )

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _compare  # type: ignore[misc]


def _extreme(name: str, choose: Callable[[Operand, Operand], Value], beats: Any) -> Any:
    """Registers, for "max": amax, argmax, and the three forms of max."""

    def check(terms: list[Value]) -> None:
        if not terms:
            raise ArgumentError(f"{name} is given an empty vector; expected at least one element")

    def shared(terms: list[Value]) -> Value:
        check(terms)
        best = functools.reduce(choose, terms)
        if best.tape.is_mask or not is_float(best) or len(terms) <= 2:
            return best
        # Equal elements share the gradient equally. The share's value is 0.
        ties = [term == best for term in terms]
        steps = [
            where(tie, term - detach(term), 0.0) for tie, term in zip(ties, terms, strict=True)
        ]
        share = total(stack(steps)) / total(stack(ties))
        return where(abs(best) < math.inf, detach(best) + share, best)

    def first(terms: list[Value]) -> Chosen:
        check(terms)
        best, at = terms[0], constant(terms[0].tape, 0, "int64")
        for place, term in enumerate(terms[1:], 1):
            wins = beats(term, best) | ((term != term) & (best == best))
            best, at = where(wins, term, best), where(wins, place, at)
        return Chosen(best, at)

    @rule(f"a{name}")
    def value(input: Value, dim: Dim = None, keepdim: bool = False) -> Value:
        return _reduce(input, dim, keepdim, input.type_name, shared)

    @rule(f"arg{name}")
    def index(input: Value, dim: int | None = None, keepdim: bool = False) -> Value:
        return _reduce(input, dim, keepdim, "int64", lambda terms: first(terms).indices)

    @rule(name)
    def either(input: Value, dim: Any = None, keepdim: bool = False, other: Any = None) -> Any:
        if other is not None or isinstance(dim, Value):
            return choose(input, dim if other is None else other)
        if dim is None:
            return value(input)
        values = _reduce(input, dim, keepdim, input.type_name, lambda terms: first(terms).values)
        return Chosen(values, index(input, dim, keepdim))

    return value


_largest = _extreme("max", maximum, operator.gt)
_smallest = _extreme("min", minimum, operator.lt)


@rule("logsumexp")
def _logsumexp(input: Value, dim: Dim, keepdim: bool = False) -> Value:
    x = cast(input, float_type(input.type_name))

    def shift(keepdim: bool) -> Value:
        largest = _largest(detach(x), dim, keepdim)
        return detach(where(abs(largest) < math.inf, largest, 0.0))

    return log(total(exp(x - shift(True)), dim, keepdim)) + shift(keepdim)


@rule("vector_norm")
def vector_norm(
    input: Value, ord: float = 2, dim: Dim = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    type_name = float_type(input.type_name if dtype is None else dtypes.name_of(dtype))
    x = cast(cast(input, type_name), dtypes.COMPUTED_IN[type_name])
    if ord == 0:
        norm = total(x != 0, dim, keepdim)
    elif ord == 1:
        norm = total(abs(x), dim, keepdim)
    elif abs(ord) == math.inf:
        norm = (_largest if ord > 0 else _smallest)(abs(x), dim, keepdim)
    else:
        # The gradient at 0 is 0.
        terms = x * x if ord == 2 else where(x == 0, detach(abs(x) ** ord), abs(x) ** ord)
        powers = total(terms, dim, keepdim)
        norm = where(powers == 0, 0.0, sqrt(powers) if ord == 2 else powers ** (1 / ord))
    return cast(norm, type_name)


@rule("norm")
def _norm(
    input: Value, p: Any = None, dim: Dim = None, keepdim: bool = False, **more: Any
) -> Value:
    order = more.pop("ord", p)
    if any(value is not None for value in more.values()):
        raise NoRuleError(f"norm is given {', '.join(more)}; expected p, dim and keepdim")
    if order in (None, "fro"):
        return vector_norm(input, 2, dim, keepdim)
    if len(axes_of(dim, input.ndim)) > 1:
        raise NoRuleError("norm is given an order and several axes; expected vector_norm")
    return vector_norm(input, order, dim, keepdim)


def _sum_of_products(a: Value, b: Value, dim: int = -1) -> Value:
    a, b = pair(a, b)
    wide = dtypes.COMPUTED_IN[a.type_name]
    return cast(total(cast(a, wide) * cast(b, wide), dim), a.type_name)


@rule("matmul", "bmm", "mm", "mv", "dot", "vdot")
def _matmul(input: Value, other: Value) -> Value:
    shapes = [getattr(x, "shape", ()) for x in (input, other)]
    if not all(shapes) or input.shape[-1] != other.shape[-2:][0]:
        raise ArgumentError(
            f"a product is given shapes {shapes[0]} and {shapes[1]}; expected equal inner sizes"
        )
    if other.ndim == 1:
        return _sum_of_products(input, other)
    if input.ndim == 1:
        return _sum_of_products(input[:, None], other, -2)
    return _sum_of_products(input[..., None], other[..., None, :, :], -2)


@rule("linear")
def _linear(input: Value, weight: Value, bias: Value | None = None) -> Value:
    product = _matmul(input, weight.permute())
    return product if bias is None else product + bias


rule("vecdot")(lambda x, y, dim=-1: _sum_of_products(x, y, dim))


@rule("isin")
def _isin(elements: Any, test_elements: Any, invert: bool = False) -> Value:
    if isinstance(elements, tuple):
        return stack([_isin(each, test_elements, invert) for each in elements])
    if isinstance(test_elements, tuple):
        tape = tape_of((elements, test_elements))
        found: Value = constant(tape, False, "bool").expand(getattr(elements, "shape", ()))
        for each in test_elements:
            found |= elements == each
    elif isinstance(test_elements, Value):
        column = unsqueeze(elements, -1) if isinstance(elements, Value) else elements
        found = _any(test_elements.flatten() == column, -1)
    else:
        found = elements == test_elements
    return ~found if invert else found


@rule("searchsorted")
def _searchsorted(
    sorted_sequence: Value | tuple[Any, ...],
    input: Operand,
    side: str | None = None,
    right: bool = False,
    out_int32: bool = False,
) -> Value:
    """A binary search, so that the sequence may be long."""
    if not isinstance(sorted_sequence, Value):
        raise UntraceableError("searchsorted is given a list; expected an array, or rapt.table")
    if sorted_sequence.ndim != 1 or side not in (None, "left", "right"):
        raise UnsupportedError("searchsorted expects a vector, and a side of 'left' or 'right'")
    length = int(sorted_sequence.shape[0])
    count = constant(sorted_sequence.tape, 0, "int64").expand(getattr(input, "shape", ()))
    for bit in reversed(range(length.bit_length())):
        tried = minimum(count + (1 << bit), length)
        entry = sorted_sequence[tried - 1]
        count = where(entry > input if right or side == "right" else entry >= input, count, tried)
    return cast(count, "int32" if out_int32 else "int64")


@rule("bucketize")
def _bucketize(
    input: Operand, boundaries: Value, out_int32: bool = False, right: bool = False
) -> Value:
    return _searchsorted(boundaries, input, right=right, out_int32=out_int32)
