"""Mathematical functions and activations, as formulas in the expression's own operations.

Each is written so that its derivative is PyTorch's too, at a kink as elsewhere.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from rapt._errors import ArgumentError, UnsupportedError
from rapt._trace.arithmetic import clamp, is_float, maximum, minimum, trunc, where
from rapt._trace.dtypes import COMPUTED_IN
from rapt._trace.nodes import as_value, cast, compute, float_type, pair, result_type
from rapt._trace.value import Operand, Value, rule, tape_of

Formula = Callable[..., Value]


def _primitive(name: str) -> Callable[[Value], Value]:
    @rule(name)
    def function(input: Value) -> Value:
        type_name = float_type(input.type_name)
        return compute(name, type_name, cast(input, type_name))

    return function


sqrt, exp, expm1, log, log2, log1p = map(
    _primitive, ("sqrt", "exp", "expm1", "log", "log2", "log1p")
)
exp2, tanh, sigmoid, erf, sin, cos, atan = map(
    _primitive, ("exp2", "tanh", "sigmoid", "erf", "sin", "cos", "atan")
)


def _on_floats(name: str, operands: int = 1) -> Callable[[Formula], Formula]:
    """The formula's first operands arrive as floats of full width. Its result is rounded once."""

    def register(formula: Formula) -> Formula:
        @functools.wraps(formula)
        def function(*args: Any, **kwargs: Any) -> Value:
            keys = ("input", "other")[len(args) : operands]
            args = (*args, *(kwargs.pop(key) for key in keys if key in kwargs))
            tape, type_name = tape_of(args), float_type(result_type(*args[:operands]))
            wide = [as_value(tape, x, COMPUTED_IN[type_name]) for x in args[:operands]]
            return cast(formula(*wide, *args[operands:], **kwargs), type_name)

        return rule(name)(function)

    return register


@rule("sign")
def sign(input: Value) -> Value:
    if input.type_name == "bool":
        return input
    return cast(input > 0, input.type_name) - cast(input < 0, input.type_name)


@rule("signbit")
def signbit(input: Value) -> Value:
    return (input < 0) | (1 / input < 0) if is_float(input) else input < 0


@rule("isfinite")
def isfinite(input: Value) -> Value:
    return abs(input) < math.inf


rule("isnan")(lambda input: input != input)
rule("isinf")(lambda input: abs(input) == math.inf)
rule("isposinf")(lambda input: input == math.inf)
rule("isneginf")(lambda input: input == -math.inf)
rule("square")(lambda input: input**2)
rule("frac")(lambda input: input - trunc(input))
rule("lerp")(lambda input, end, weight: input + weight * (end - input))
rule("addcmul")(lambda input, tensor1, tensor2, value=1: input + value * tensor1 * tensor2)
rule("addcdiv")(lambda input, tensor1, tensor2, value=1: input + value * tensor1 / tensor2)
rule("heaviside")(lambda input, values: where(input == 0, values, cast(input > 0, input.type_name)))

_LARGEST = {
    "float16": 65504.0,
    "bfloat16": (2 - 2**-7) * 2.0**127,
    "float32": (2 - 2**-23) * 2.0**127,
    "float64": (2 - 2**-52) * 2.0**1023,
}


@rule("nan_to_num")
def _nan_to_num(
    input: Value, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Value:
    if not is_float(input):
        return input
    largest = _LARGEST[input.type_name]
    x = where(input == math.inf, largest if posinf is None else posinf, input)
    x = where(input == -math.inf, -largest if neginf is None else neginf, x)
    return where(input != input, 0.0 if nan is None else nan, x)


def _ignoring_nan(name: str, choose: Formula) -> None:
    @rule(name)
    def function(input: Operand, other: Operand) -> Value:
        a, b = pair(input, other)
        return where(b != b, a, where(a != a, b, choose(a, b)))


_ignoring_nan("fmax", maximum)
_ignoring_nan("fmin", minimum)

_on_floats("reciprocal")(lambda input: 1 / input)
_on_floats("rsqrt")(lambda input: 1 / sqrt(input))
_on_floats("log10")(lambda input: log(cast(input, "float64")) / math.log(10))
_on_floats("tan")(lambda input: sin(input) / cos(input))
_on_floats("sinh")(lambda input: (expm1(input) - expm1(-input)) / 2)
_on_floats("cosh")(lambda input: (exp(input) + exp(-input)) / 2)
_on_floats("asin")(lambda input: 2 * atan(input / (1 + sqrt((1 - input) * (1 + input)))))
_on_floats("acos")(lambda input: 2 * atan(sqrt((1 - input) / (1 + input))))
_on_floats("atanh")(lambda input: (log1p(input) - log1p(-input)) / 2)
_on_floats("acosh")(lambda input: 2 * log(sqrt((input + 1) / 2) + sqrt((input - 1) / 2)))
_on_floats("deg2rad")(lambda input: input * (math.pi / 180))
_on_floats("rad2deg")(lambda input: input * (180 / math.pi))
_on_floats("copysign", 2)(lambda input, other: where(signbit(other), -abs(input), abs(input)))
_on_floats("xlogy", 2)(
    lambda input, other: where(
        (input == 0) & ((other <= 0) | (other == math.inf)), 0.0, input * log(other)
    )
)


@_on_floats("sinc")
def _sinc(input: Value) -> Value:
    """Near 0, where the quotient's derivatives would lose their digits, the series takes over."""
    angle = math.pi * input
    square = angle * angle
    series = 1 - square / 110
    for n in (8, 6, 4, 2):
        series = 1 - square / (n * (n + 1)) * series
    return where(abs(angle) < 0.25, series, sin(angle) / angle)


@_on_floats("erfc")
def _erfc(input: Value) -> Value:
    """Where 1 - erf would lose its digits, Laplace's continued fraction takes over."""
    x = fraction = cast(input, "float64")
    for step in range(16, 0, -1):
        fraction = x + step / 2 / fraction
    return where(x > 3, exp(-x * x) / (math.sqrt(math.pi) * fraction), 1 - erf(x))


@_on_floats("hypot", 2)
def _hypot(input: Value, other: Value) -> Value:
    x, y = cast(input, "float64"), cast(other, "float64")
    return where((abs(x) == math.inf) | (abs(y) == math.inf), math.inf, sqrt(x * x + y * y))


@_on_floats("asinh")
def _asinh(input: Value) -> Value:
    size = where(input < 0, -input, input)
    near = log1p(size + size * size / (1 + sqrt(1 + size * size)))
    result = where(size > 2.0**28, log(size) + math.log(2), near)
    return where(input < 0, -result, result)


@_on_floats("atan2", 2)
def _atan2(input: Value, other: Value) -> Value:
    are_infinite = (abs(input) == math.inf) & (abs(other) == math.inf)
    y, x = (where(are_infinite, sign(each), each) for each in (input, other))
    quarter = where(signbit(y), as_value(y.tape, -math.pi / 2, y.type_name), math.pi / 2)
    shallow = where((x == 0) & (y == 0), 0.0, atan(y / x)) + where(signbit(x), 2 * quarter, 0.0)
    return where(abs(y) > abs(x), quarter - atan(x / y), shallow)


@_on_floats("logaddexp", 2)
def _logaddexp(input: Value, other: Value) -> Value:
    # At a tie, maximum and minimum would move together, and the curvature would be lost.
    leads = input > other
    high, low = where(leads, input, other), where(leads, other, input)
    return where(abs(high) == math.inf, maximum(input, other), high + log1p(exp(low - high)))


@_on_floats("logit")
def _logit(input: Value, eps: float | None = None) -> Value:
    x = input if eps is None else clamp(input, eps, 1 - eps)
    return log(x / (1 - x))


@rule("threshold", "_threshold")
def _threshold(input: Value, threshold: float, value: float) -> Value:
    return where(input <= threshold, value, input)


@rule("hardtanh")
def _hardtanh(input: Value, min_val: float = -1.0, max_val: float = 1.0) -> Value:
    low, high = (as_value(input.tape, limit, input.type_name) for limit in (min_val, max_val))
    return where(input <= low, low, where(input >= high, high, input))


rule("relu")(lambda input: _threshold(input, 0, 0))
rule("relu6")(lambda input: _hardtanh(input, 0, 6))


@_on_floats("gelu")
def _gelu(input: Value, approximate: str = "none") -> Value:
    if approximate == "none":
        return 0.5 * input * (1 + erf(input * math.sqrt(0.5)))
    if approximate == "tanh":
        return 0.5 * input * (1 + tanh(math.sqrt(2 / math.pi) * (input + 0.044715 * input**3)))
    raise ArgumentError(f"approximate is {approximate!r}; expected 'none' or 'tanh'")


@_on_floats("softplus")
def _softplus(input: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    scaled = input * beta
    return where(scaled > threshold, input, log1p(exp(scaled)) / beta)


@_on_floats("logsigmoid")
def _logsigmoid(input: Value) -> Value:
    is_negative = input < 0
    return where(is_negative, input, 0.0) - log1p(exp(where(is_negative, input, -input)))


@_on_floats("elu")
def _elu(input: Value, alpha: float = 1.0) -> Value:
    return where(input > 0, input, alpha * expm1(input))


@_on_floats("leaky_relu")
def _leaky_relu(input: Value, negative_slope: float = 0.01) -> Value:
    return where(input > 0, input, input * negative_slope)


@_on_floats("softshrink")
def _softshrink(input: Value, lambd: float = 0.5) -> Value:
    return where(abs(input) <= lambd, 0.0, input - sign(input) * lambd)


_on_floats("celu")(lambda input, alpha=1.0: where(input > 0, input, alpha * expm1(input / alpha)))
_on_floats("selu")(lambda input: 1.0507009873554805 * _elu(input, 1.6732632423543772))
_on_floats("silu")(lambda input: input * sigmoid(input))
_on_floats("mish")(lambda input: input * tanh(_softplus(input)))
rule("softsign")(lambda input: input / (1 + abs(input)))
rule("tanhshrink")(lambda input: input - tanh(input))
_on_floats("hardshrink")(lambda input, lambd=0.5: where(abs(input) <= lambd, 0.0, input))
_on_floats("hardsigmoid")(lambda input: _hardtanh(input + 3, 0, 6) / 6)
_on_floats("hardswish")(lambda input: input * _hardtanh(input + 3, 0, 6) / 6)


@rule("dropout")
def _dropout(input: Value, p: float = 0.5, training: bool = True) -> Value:
    if training and p != 0:
        raise UnsupportedError(
            "dropout draws random numbers, which a function cannot; expected attention's dropout="
        )
    return input
