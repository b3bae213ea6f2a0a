"""Turns mask and score functions that are written in JAX into Rapt's expressions.

JAX traces the function on scalars. An equation that involves none of its arguments then runs in JAX
as usual, and its result is a table. Each of the others is written to the tape, by `_primitives`.
"""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from rapt import _trace
from rapt._arrays import is_tracer
from rapt._errors import UnsupportedError, wrong_type
from rapt._trace import Traced, dtypes, eager, has_been_traced
from rapt._trace.arithmetic import detach, floor_divide, is_float, remainder, where
from rapt._trace.formulas import isfinite
from rapt._trace.nodes import cast, constant
from rapt._trace.refusals import UntraceableError
from rapt._trace.shapes import stack
from rapt._trace.stand_in import PlainStandIn, shown
from rapt._trace.tape import Tape
from rapt._trace.value import Value, lift, read_of, tape_of
from rapt.jax._primitives import RULES, select
from rapt.masks._mask import with_functions_changed

# The primitives that only call a jaxpr, and the parameter that holds it.
_CALLS = {
    **dict.fromkeys(("jit", "remat2"), "jaxpr"),
    **dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
}
_FLOORED = {"floor_divide": floor_divide, "remainder": remainder}
_MOST_STEPS = 256
_NEEDS_VALUE = (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError)


def trace_mask(function: Any) -> Traced:
    return _traced(function, "mask", True, False)


def trace_score(function: Any, in_float64: bool) -> Traced:
    return _traced(function, "score_mod", False, in_float64)


def _traced(function: Any, name: str, is_mask: bool, in_float64: bool) -> Traced:
    if has_been_traced(function):
        return function
    if not callable(function):
        raise wrong_type(name, function, eager.expected(is_mask))
    tape = Tape(is_mask, None, PlainStandIn, may_change_arrays=False)
    with (
        contextlib.suppress(jax.errors.TracerArrayConversionError),
        eager.blaming(function, name, is_mask),
    ):
        arguments = eager.as_seen(eager.stand_ins(tape), in_float64)
        return eager.finish(tape, with_functions_changed(function, _on_stand_ins)(*arguments))
    # It uses NumPy, which Rapt's own tracer follows.
    if is_mask:
        return _trace.trace_mask(function)
    return _trace.trace_score(function, in_float64=in_float64)


def _on_stand_ins(function: Callable[..., Any]) -> Callable[..., Any]:
    def translated(*arguments: Any) -> Any:
        tape, index_type = tape_of(arguments), jnp.result_type(int).name
        *score, b, h, p, j = lift(tape, arguments)
        values = [*score, *(cast(x, index_type) for x in (b, h, p, j))]
        try:
            jaxpr = _jaxpr_of(lambda *scalars: _answer(function(*scalars), tape), values)
        except _NEEDS_VALUE as error:
            raise UntraceableError(
                "a traced value is used as a Python bool or number, but it stands for every "
                "position at once. Use &, | and ~ for logic, jnp.where to choose, and a JAX array "
                "in place of a list"
            ).with_traceback(error.__traceback__) from None
        interpreter = _Interpreter(tape, 0 if tape.is_mask else 2)
        (answer,) = interpreter.run(jaxpr, values)
        return shown(interpreter.as_value(answer, jaxpr.out_avals[0]))

    return translated


def _answer(returned: Any, tape: Tape) -> Any:
    if not isinstance(returned, (jax.Array, np.ndarray, np.generic, int, float)):
        eager.finish(tape, returned)  # This refuses it.
    return returned


def _jaxpr_of(function: Callable[..., Any], values: Sequence[Value]) -> Any:
    """JAX remembers each function's jaxpr, so give it a new function at each call."""
    types = [jax.ShapeDtypeStruct(x.shape, jnp.dtype(x.type_name)) for x in values]
    return jax.make_jaxpr(function)(*types)


def _bind(equation: Any, operands: Sequence[Any]) -> list[Any]:
    parameters = equation.primitive.get_bind_params(equation.params)
    results = equation.primitive.bind(*operands, **parameters)
    return list(results) if equation.primitive.multiple_results else [results]


def _in_jax(equation: Any, operands: Sequence[Any]) -> list[Any]:
    """A constant stays one even under jit, so that the kernels need not read it from a table."""
    if any(map(is_tracer, operands)):
        return _bind(equation, operands)
    with jax.ensure_compile_time_eval():
        return _bind(equation, operands)


def _floored_division(call: Any) -> Callable[[Value, Value], Value] | None:
    """JAX spells // and % on integers in a dozen primitives. Rapt has each as one, whose range it
    can bound exactly, so that a mask's blocks are found without evaluating their pairs."""
    source = call.params["jaxpr"].jaxpr.debug_info
    is_integral = all(jnp.issubdtype(x.aval.dtype, jnp.integer) for x in call.outvars)
    is_of_jax = source.func_filename == inspect.unwrap(jnp.remainder).__code__.co_filename
    return _FLOORED.get(source.func_name) if is_integral and is_of_jax else None


class _Interpreter:
    """Each variable of a jaxpr holds a Value if an argument went into it, or else a JAX array."""

    def __init__(self, tape: Tape, derivatives: int) -> None:
        self.tape = tape
        self.derivatives = derivatives  # How many times the result may yet be differentiated.

    def as_value(self, x: Any, aval: Any) -> Value:
        if isinstance(x, Value):
            return x
        if aval.shape or is_tracer(x):
            return read_of(self.tape, x if isinstance(x, jax.Array) else np.asarray(x))
        return constant(self.tape, np.asarray(x).item(), dtypes.name_of(aval.dtype))

    def run(self, jaxpr: Any, arguments: Sequence[Any]) -> list[Any]:
        is_closed = isinstance(jaxpr, core.ClosedJaxpr)
        jaxpr, captured = (jaxpr.jaxpr, jaxpr.consts) if is_closed else (jaxpr, ())
        held = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*captured, *arguments), strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else held[atom]

        for equation in jaxpr.eqns:
            operands = [*map(read, equation.invars)]
            involves_argument = any(isinstance(x, Value) for x in operands)
            results = (self.write if involves_argument else _in_jax)(equation, operands)
            held.update(zip(equation.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def values(self, arrays: Sequence[Any], variables: Sequence[Any]) -> list[Value]:
        return [self.as_value(x, of.aval) for x, of in zip(arrays, variables, strict=True)]

    def write(self, equation: Any, operands: Sequence[Any]) -> list[Any]:
        name, parameters = equation.primitive.name, equation.params
        if name == "custom_jvp_call" and self.derivatives:
            return self.with_custom_jvp(equation, operands)
        if name == "custom_vjp_call" and self.derivatives:
            raise UnsupportedError(
                "it calls a jax.custom_vjp, whose derivative would be lost; expected jax.custom_jvp"
            )
        if name == "jit" and (operation := _floored_division(equation)):
            a, b = self.values(operands, equation.invars)
            type_name = dtypes.name_of(equation.outvars[0].aval.dtype)
            return [operation(cast(a, type_name), cast(b, type_name))]
        if name in _CALLS:
            return self.run(parameters[_CALLS[name]], operands)
        if name == "scan":
            return self.unrolled(equation, operands)
        if name == "cond":
            which, *rest = operands
            branches = [self.run(branch, rest) for branch in parameters["branches"]]
            index = self.as_value(which, equation.invars[0].aval)
            cases = zip(*(self.values(each, equation.outvars) for each in branches), strict=True)
            return [select(index, *case) for case in cases]
        if name not in RULES:
            raise UnsupportedError(
                f"{name} is not one of JAX's primitives that Rapt can trace; expected those in "
                "docs/jax.md. Write it with those, or compute it beforehand and index the result"
            )
        (result,) = equation.outvars
        value = RULES[name](result.aval, parameters, *self.values(operands, equation.invars))
        return [cast(value, dtypes.name_of(result.aval.dtype))]

    def unrolled(self, equation: Any, operands: Sequence[Any]) -> list[Any]:
        """A scan, which is also what jnp.searchsorted and a fori_loop of fixed length are."""
        parameters = equation.params
        body, length = parameters["jaxpr"], parameters["length"]
        if not 0 < length <= _MOST_STEPS:
            raise UnsupportedError(
                f"a loop has {length} steps; expected 1 to {_MOST_STEPS}, since it is unrolled"
            )
        first, count = parameters["num_consts"], parameters["num_carry"]
        fixed, carry = operands[:first], operands[first : first + count]
        scanned = self.values(operands[first + count :], equation.invars[first + count :])
        outputs = {}
        for step in range(length)[:: -1 if parameters["reverse"] else 1]:
            results = self.run(body, [*fixed, *carry, *(x[step] for x in scanned)])
            carry = results[:count]
            outputs[step] = self.values(results[count:], body.jaxpr.outvars[count:])
        columns = zip(*(outputs[step] for step in range(length)), strict=True)
        return [*carry, *(stack(column, 0) for column in columns)]

    def with_custom_jvp(self, equation: Any, operands: Sequence[Any]) -> list[Any]:
        """f(x) becomes f(c) + f'(c + d/2) d, where c is x held constant and d is x - c.

        As d is 0, the value is f's. By the midpoint rule, the first and second derivatives are
        those that the custom f' gives.
        """
        values = self.values(operands, equation.invars)
        moving = [
            place
            for place, (x, value) in enumerate(zip(operands, values, strict=True))
            if is_float(value) and (isinstance(x, Value) or is_tracer(x))
        ]
        steps = [where(isfinite(values[n]), values[n] - detach(values[n]), 0.0) for n in moving]
        middle = list(values)
        for place, step in zip(moving, steps, strict=True):
            middle[place] = detach(values[place]) + step / 2
        floats = [
            n for n, x in enumerate(equation.outvars) if jnp.issubdtype(x.aval.dtype, jnp.floating)
        ]

        def slope(*arrays: Any) -> Any:
            point, direction = arrays[: len(values)], arrays[len(values) :]

            def of_moving(*moved: Any) -> Any:
                changed = dict(zip(moving, moved, strict=True))
                results = _bind(equation, [changed.get(n, x) for n, x in enumerate(point)])
                return [results[n] for n in floats]

            return jax.jvp(of_moving, [point[n] for n in moving], list(direction))[1]

        plain = _Interpreter(self.tape, 0).run(equation.params["call_jaxpr"], operands)
        results = [*map(detach, self.values(plain, equation.outvars))]
        inner = _Interpreter(self.tape, self.derivatives - 1)
        changes = inner.run(_jaxpr_of(slope, [*middle, *steps]), [*middle, *steps])
        for n, given in zip(floats, changes, strict=True):
            change = self.as_value(given, equation.outvars[n].aval)
            # Where f' is infinite, its product with 0 must not spoil the value.
            results[n] = results[n] + where(change == change, change, 0.0)
        return results
