"""Gives a value the gradient that a user's own backward function computes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from rapt._errors import UnsupportedError
from rapt._trace.arithmetic import detach, is_float, where
from rapt._trace.dtypes import COMPUTED_IN
from rapt._trace.nodes import apply, as_value, cast, constant
from rapt._trace.value import Value, lift

# The operands in which an operation is linear, while the others stay fixed.
_LINEAR_IN: dict[str, list[tuple[int, ...]]] = {
    "negate": [(0,)],
    "detach": [(0,)],
    "add": [(0, 1)],
    "subtract": [(0, 1)],
    "multiply": [(0,), (1,)],
    "divide": [(0,)],
    "where": [(1, 2)],
    **{f"convert {name}": [(0,)] for name in ("float16", "bfloat16", "float32", "float64")},
}


def is_differentiable(x: Any) -> bool:
    return isinstance(x, Value) and is_float(x) and not x.tape.is_mask


def _is_linear(result: Value, variable: Value) -> bool:
    """Whether `result` is `variable` times something that does not depend on it."""
    zeros = {result.tape.real(0.0), result.tape.real(-0.0), result.tape.add("int 0")}
    dependent, linear = {variable.node}, {variable.node}
    for number, (words, operands) in enumerate(result.tape.nodes[: result.node + 1]):
        operands = operands[1:] if words == "read" else operands
        if words.startswith("convert") and operands[0] in zeros:
            zeros.add(number)
        if dependent.intersection(operands):
            dependent.add(number)
            for places in _LINEAR_IN.get(words, ()):
                if all(
                    x in linear or x in zeros if place in places else x not in dependent
                    for place, x in enumerate(operands)
                ):
                    linear.add(number)
    return result.node in linear or result.node in zeros


def _step(x: Value, type_name: str) -> Value:
    """0, with the derivative of `x` wherever that is finite."""
    return cast(where(abs(x) < math.inf, x - detach(x), 0.0), type_name)


def with_backward(
    name: str, inputs: Sequence[Any], output: Any, backward: Callable[[Value, Value], Sequence[Any]]
) -> Any:
    """A backward function that is linear in the gradient just multiplies it by a slope.

    So the output is detached, and each input adds the first two terms of a Taylor series, which are
    0 but have that slope and its derivative. `backward` takes the gradient, and the saved output.
    """
    is_wanted = any(is_differentiable(x) for x in inputs)
    if not is_wanted or (isinstance(output, Value) and not is_float(output)):
        return output
    if not isinstance(output, Value) or any(getattr(x, "shape", ()) for x in (output, *inputs)):
        raise UnsupportedError(
            f"the autograd.Function {name} has vectors or several outputs; "
            "expected scalars in, and one scalar out"
        )
    tape, wide = output.tape, COMPUTED_IN[output.type_name]
    # This node only probes the backward function, and never reaches an answer.
    gradient = Value(tape, output.type_name, tape.add(f"gradient {len(tape.nodes)}"))
    steps = {}
    probes = lift(tape, backward(gradient, output))
    for n, (x, probe) in enumerate(zip(inputs, probes, strict=False)):
        if probe is None or not is_differentiable(x):
            continue
        if not isinstance(probe, Value) or probe.shape or not _is_linear(probe, gradient):
            raise UnsupportedError(
                f"the backward of {name} is not linear in its gradient; "
                "expected the gradient times something that does not depend on it"
            )
        steps[n] = _step(x, wide)

    def slopes_at(saved_output: Value) -> list[Value]:
        slopes = lift(tape, backward(constant(tape, 1.0, output.type_name), saved_output))
        return [as_value(tape, slopes[n], wide) for n in steps]

    result = cast(detach(output), wide)
    for step, slope in zip(steps.values(), slopes_at(output), strict=True):
        result = result + apply("chain", wide, step, detach(slope))
    for step, slope in zip(steps.values(), slopes_at(cast(result, output.type_name)), strict=True):
        result = result + 0.5 * step * _step(slope, wide)
    return cast(result, output.type_name)
