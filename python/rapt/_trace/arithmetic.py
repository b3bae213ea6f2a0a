"""Operators, comparisons, choices and changes of type."""

import functools
import math
from collections.abc import Callable
from typing import Any

from rapt._errors import ArgumentError, ArgumentTypeError
from rapt._trace import dtypes
from rapt._trace.dtypes import BOOL, CATEGORY, COMPUTED_IN, FLOAT, HALVES, INTEGER
from rapt._trace.nodes import apply, as_value, cast, compute, float_type, pair, result_type
from rapt._trace.refusals import NoRuleError
from rapt._trace.value import Operand, Value, rule, tape_of

Binary = Callable[[Operand, Operand], Value]


def is_float(x: Value) -> bool:
    return CATEGORY[x.type_name] == FLOAT


def _require(name: str, x: Value, *categories: int) -> None:
    if CATEGORY[x.type_name] not in categories:
        expected = " or ".join(("bools", "integers", "floats")[each] for each in categories)
        way_out = " Use ~, &, | and ^ for logic." if x.type_name == "bool" else ""
        raise ArgumentTypeError(f"{name} is given {x.type_name}; expected {expected}.{way_out}")


def _binary(
    name: str, words: str, *categories: int, on_bools: str = "", write: Any = compute
) -> Binary:
    @rule(name)
    def function(input: Operand, other: Operand) -> Value:
        a, b = pair(input, other)
        if on_bools and a.type_name == "bool":
            return apply(on_bools, "bool", a, b)
        _require(name, a, *categories)
        result: Value = write(words, a.type_name, a, b)
        return result

    return function


# The result of such an operation always fits its operands' type.
_closed = functools.partial(_binary, write=apply)


def _comparison(name: str, words: str, is_mirrored: bool = False) -> Binary:
    @rule(name)
    def function(input: Operand, other: Operand) -> Value:
        a, b = pair(input, other)
        return apply(words, "bool", b, a) if is_mirrored else apply(words, "bool", a, b)

    return function


def _logical(name: str, words: str) -> Binary:
    @rule(name)
    def function(input: Operand, other: Operand) -> Value:
        return apply(words, "bool", *pair(input, other, "bool"))

    return function


_add = _binary("add", "add", INTEGER, FLOAT, on_bools="bit_or")
_subtract = _binary("sub", "subtract", INTEGER, FLOAT)
_multiply = _binary("mul", "multiply", INTEGER, FLOAT, on_bools="bit_and")
_power = _binary("pow", "power", INTEGER, FLOAT)
floor_divide = _binary("floor_divide", "floor_divide", INTEGER, FLOAT)
remainder = _binary("remainder", "remainder", INTEGER, FLOAT)
_binary("bitwise_left_shift", "shift_left", INTEGER)
_binary("bitwise_right_shift", "shift_right", INTEGER)
minimum = _closed("minimum", "minimum", INTEGER, FLOAT, on_bools="bit_and")
maximum = _closed("maximum", "maximum", INTEGER, FLOAT, on_bools="bit_or")
_closed("bitwise_and", "bit_and", BOOL, INTEGER, on_bools="bit_and")
_closed("bitwise_or", "bit_or", BOOL, INTEGER, on_bools="bit_or")
_closed("bitwise_xor", "bit_xor", BOOL, INTEGER, on_bools="bit_xor")
_comparison("eq", "equal")
_comparison("ne", "not_equal")
_comparison("lt", "less")
_comparison("le", "less_equal")
_comparison("gt", "less", is_mirrored=True)
_comparison("ge", "less_equal", is_mirrored=True)
_logical("logical_and", "bit_and")
_logical("logical_or", "bit_or")
_logical("logical_xor", "bit_xor")


def _is_number(x: Operand) -> bool:
    return not isinstance(x, Value) or x.is_weak


@rule("add")
def add(input: Operand, other: Operand, *, alpha: Operand | None = None) -> Value:
    return _add(input, other if alpha is None else other * alpha)


@rule("sub")
def subtract(input: Operand, other: Operand, *, alpha: Operand | None = None) -> Value:
    return _subtract(input, other if alpha is None else other * alpha)


def _scale_half(words: str, x: Operand, number: Operand, type_name: str) -> Value:
    """PyTorch does not round a Python factor or divisor to a half type."""
    return compute(words, type_name, *pair(x, number, "float32"))


@rule("mul")
def multiply(input: Operand, other: Operand) -> Value:
    x, factor = (other, input) if _is_number(input) else (input, other)
    if isinstance(x, Value) and x.type_name in HALVES and _is_number(factor):
        return _scale_half("multiply", x, factor, x.type_name)
    return _multiply(input, other)


@rule("div")
def divide(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(input, other)
    if rounding_mode == "trunc":
        a, b = pair(input, other)
        return trunc(a / b) if is_float(a) else _divide_towards_zero(a, b)
    if rounding_mode is not None:
        raise ArgumentError(f"rounding_mode is {rounding_mode!r}; expected 'floor' or 'trunc'")
    type_name = float_type(result_type(input, other))
    if type_name in HALVES and _is_number(other):
        return _scale_half("divide", input, other, type_name)
    return compute("divide", type_name, *pair(input, other, type_name))


def _divide_towards_zero(a: Value, b: Value) -> Value:
    return a // b + ((a % b != 0) & ((a < 0) != (b < 0)))


@rule("fmod")
def fmod(input: Operand, other: Operand) -> Value:
    a, b = pair(input, other)
    if not is_float(a):
        return a - _divide_towards_zero(a, b) * b
    size = abs(b)
    return where(a < 0, -(-a % size), a % size)


@rule("divmod")
def _divmod(input: Operand, other: Operand) -> tuple[Value, Value]:
    return floor_divide(input, other), remainder(input, other)


@rule("pow")
def power(input: Operand, exponent: Operand) -> Value:
    # The usual exponents have forms that are far cheaper, and PyTorch uses those too.
    if isinstance(input, Value) and not isinstance(exponent, Value):
        x = cast(input, result_type(input, exponent))
        if x.type_name not in HALVES and exponent in (1, 2, 3):
            return x if exponent == 1 else x * x if exponent == 2 else x * x * x
        if exponent == 0.5:
            return compute("sqrt", x.type_name, x)
    return _power(input, exponent)


@rule("neg")
def negate(input: Value) -> Value:
    _require("neg", input, INTEGER, FLOAT)
    return compute("negate", input.type_name, input)


@rule("abs")
def absolute(input: Value) -> Value:
    return input if input.type_name == "bool" else compute("abs", input.type_name, input)


@rule("bitwise_not")
def invert(input: Value) -> Value:
    _require("~", input, BOOL, INTEGER)
    return compute("bit_not", input.type_name, input)


@rule("logical_not")
def _logical_not(input: Value) -> Value:
    return ~cast(input, "bool")


@rule("floor")
def floor(input: Value) -> Value:
    return apply("floor", input.type_name, input) if is_float(input) else input


@rule("ceil")
def ceil(input: Value) -> Value:
    return -floor(-input) if is_float(input) else input


@rule("trunc")
def trunc(input: Value) -> Value:
    return where(input < 0, ceil(input), floor(input)) if is_float(input) else input


@rule("round")
def _round(input: Value, decimals: int | None = 0) -> Value:
    if not decimals:
        return apply("round", input.type_name, input) if is_float(input) else input
    _require("round with decimals", input, FLOAT)
    x, scale = cast(input, COMPUTED_IN[input.type_name]), 10.0 ** abs(decimals)
    rounded = _round(x * scale) / scale if decimals > 0 else _round(x / scale) * scale
    return cast(rounded, input.type_name)


@rule("where")
def where(condition: Operand, input: Operand, other: Operand) -> Value:
    tape = tape_of((condition, input, other))
    type_name = result_type(input, other)
    choices = as_value(tape, input, type_name), as_value(tape, other, type_name)
    return apply("where", type_name, as_value(tape, condition, "bool"), *choices)


@rule("keep_where")
def _keep_where(input: Value, condition: Operand, other: Operand) -> Value:
    return where(condition, input, other)


@rule("masked_fill")
def _masked_fill(input: Value, mask: Value, value: Operand) -> Value:
    return where(mask, as_value(input.tape, value, input.type_name), input)


def _bound(x: Operand, limit: Operand, is_lower: bool) -> Value:
    a, b = pair(x, limit)
    if a.tape.is_mask or not is_float(a) or not _is_number(limit):
        return maximum(a, b) if is_lower else minimum(a, b)
    # At a constant limit no gradient passes, where maximum would pass half.
    is_held = a <= b if is_lower else a >= b
    may_be_nan = isinstance(limit, Value) or math.isnan(limit)
    return where(is_held | (b != b) if may_be_nan else is_held, b, a)


@rule("clamp")
def clamp(input: Operand, min: Operand | None = None, max: Operand | None = None) -> Value:
    if min is None and max is None:
        raise ArgumentError("clamp is given no limit; expected min, max or both")
    given = [x for x in (input, min, max) if x is not None]
    x = as_value(tape_of(given), input, result_type(*given))
    if min is not None:
        x = _bound(x, min, is_lower=True)
    return x if max is None else _bound(x, max, is_lower=False)


@rule("clamp_min")
def _clamp_min(input: Value, min: Operand) -> Value:
    return clamp(input, min=min)


@rule("clamp_max")
def _clamp_max(input: Value, max: Operand) -> Value:
    return clamp(input, max=max)


@rule("detach")
def detach(input: Value) -> Value:
    has_gradient = is_float(input) and not input.tape.is_mask
    return apply("detach", input.type_name, input) if has_gradient else input


def with_gradient_of(old: Value, new: Value) -> Value:
    """A change that autograd does not see gives the new value, but keeps the old gradient."""
    if not is_float(old) or old.tape.is_mask:
        return new
    return detach(new) - where(abs(old) < math.inf, detach(old) - old, 0.0)


@rule("alias", "clone", "contiguous", "cpu", "positive")
def _same(input: Value) -> Value:
    return input


def _is_device(target: Any) -> bool:
    if isinstance(target, str):
        return ":" in target or target in ("cpu", "cuda", "meta", "mps", "xpu")
    return target is None or isinstance(target, int) or type(target).__name__ == "device"


@rule("to", "astype")
def _to(input: Value, *targets: Any, dtype: Any = None, other: Any = None) -> Value:
    for target in (*targets, dtype, other):
        if not _is_device(target):
            name = target.type_name if isinstance(target, Value) else dtypes.name_of(target)
            input = cast(input, name)
    return input


rule("cuda")(lambda input, device=None: input)

# Each key is the method that converts to the type. PyTorch's tensor types are named after those.
CONVERSIONS = {
    **{"bool": "bool", "byte": "uint8", "char": "int8", "short": "int16", "int": "int32"},
    **{"long": "int64", "half": "float16", "bfloat16": "bfloat16", "float": "float32"},
    "double": "float64",
}


@rule("type")
def _type(input: Value, dtype: Any = None, non_blocking: bool = False) -> Value:
    if dtype is None:
        raise NoRuleError("type is given no type")
    if isinstance(dtype, str) and dtype.endswith("Tensor"):
        return cast(input, CONVERSIONS[dtype.rpartition(".")[2].removesuffix("Tensor").lower()])
    return _to(input, dtype.dtype if type(dtype).__name__ == "tensortype" else dtype)


for _method, _type_name in CONVERSIONS.items():
    rule(_method)(functools.partial(cast, type_name=_type_name))
rule("is_floating_point")(is_float)
