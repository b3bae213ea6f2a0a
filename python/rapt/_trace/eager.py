"""Calls a function on stand-ins for its arguments."""

import contextlib
import functools
import inspect
import linecache
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rapt._arrays import has_torch
from rapt._errors import ArgumentError, ArgumentTypeError, Error, UnsupportedError
from rapt._trace.dtypes import CATEGORY, FLOAT
from rapt._trace.evaluate import ARGUMENTS
from rapt._trace.memory import Cell
from rapt._trace.nodes import as_value, result_type
from rapt._trace.source import LIBRARIES
from rapt._trace.stand_in import PlainStandIn, StandIn
from rapt._trace.tape import Tape
from rapt._trace.traced import Traced
from rapt._trace.value import Value, count_of, lift

_USES_JAX = (
    "it gives a traced value to JAX; expected NumPy's functions and rapt.table(array)[index]. "
    "rapt.jax.attention also takes a function that uses JAX alone"
)


def expected(is_mask: bool) -> str:
    return f"a function of ({'' if is_mask else 'score, '}b, h, q_idx, kv_idx)"


def stand_ins(tape: Tape) -> list[StandIn]:
    return [
        tape.stand_in(Cell(Value(tape, "float32" if name == "score" else "int64", tape.add(name))))
        for name in ARGUMENTS[tape.is_mask :]
    ]


def as_seen(arguments: Sequence[Any], in_float64: bool) -> Sequence[Any]:
    """A score shows its true type, since functions convert other values to `score.dtype`."""
    return (arguments[0].double(), *arguments[1:]) if in_float64 else arguments


def finish(tape: Tape, returned: Any) -> Traced:
    answer = lift(tape, returned)
    if type(answer) is Value and tape.is_mask and answer.type_name == "bool" and not answer.shape:
        return Traced(*tape.finish(answer.node))
    wanted = "a bool" if tape.is_mask else "a number"
    if not isinstance(answer, (Value, bool, int, float)):
        raise ArgumentTypeError(f"it returns {type(returned).__name__}; expected {wanted}")
    if isinstance(answer, Value) and answer.shape:
        if count_of(answer.shape) != 1:
            raise ArgumentError(
                f"it returns a value of shape {answer.shape}; expected {wanted}. "
                "Index it fully, or reduce it with any, all or sum"
            )
        answer = answer.element((0,) * answer.ndim)
    type_name = "float64" if isinstance(answer, float) else result_type(answer)
    if tape.is_mask and type_name != "bool":
        raise ArgumentTypeError(
            f"it returns {type_name}; expected a bool, True where a key is visible. "
            "Compare the result, as in x != 0"
        )
    if not tape.is_mask and type_name == "bool":
        raise ArgumentTypeError(
            "it returns bool; expected a number, the new score. To hide keys, pass it as the mask"
        )
    if not tape.is_mask and CATEGORY[type_name] != FLOAT:
        type_name = "float64"
    return Traced(*tape.finish(as_value(tape, answer, type_name).node))


def _place(file: str, line: int | None) -> str:
    source = linecache.getline(file, line or 0).strip()
    return f'\n  File "{file}", line {line}' + (f"\n    {source}" if source else "")


def _users_line(error: Exception, function: Any) -> str:
    """The innermost line outside the libraries, or else the function's first."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in LIBRARIES:
            return _place(frame.f_code.co_filename, line)
    code = getattr(function, "__code__", None)
    return "" if code is None else _place(code.co_filename, code.co_firstlineno)


def _was_raised_in_jax(error: Exception) -> bool:
    """Where JAX takes its own frames out of a traceback, it leaves a note."""
    frames = traceback.walk_tb(error.__traceback__)
    has_frames = any(frame.f_globals.get("__name__", "").startswith("jax.") for frame, _ in frames)
    return has_frames or any("JAX" in note for note in getattr(error, "__notes__", ()))


def _takes_other_arguments(function: Any, is_mask: bool) -> bool:
    try:
        signature = inspect.signature(getattr(function, "forward", function))
    except (TypeError, ValueError):
        return False
    try:
        signature.bind(*ARGUMENTS[is_mask:])
    except TypeError:
        return True
    return False


@contextlib.contextmanager
def blaming(function: Any, name: str, is_mask: bool) -> Iterator[None]:
    """Makes the errors of a trace name the function, and show its line at fault."""
    try:
        yield
    except Error as error:
        error.args = (f"{name} cannot be traced: {error}{_users_line(error, function)}",)
        raise
    except RecursionError as error:
        raise UnsupportedError(
            f"{name} cannot be traced: it nests calls, or operations on vectors, too deeply; "
            f"expected a few hundred at most{_users_line(error, function)}"
        ) from None
    except TypeError as error:
        if _takes_other_arguments(function, is_mask):
            raise ArgumentTypeError(
                f"{name} takes other arguments ({error}); expected {expected(is_mask)}"
            ) from None
        raise


def trace(
    function: Callable[..., Any],
    name: str,
    is_mask: bool,
    in_float64: bool,
    device: Any,
    is_guarded: bool = False,
) -> Traced:
    """`is_guarded` says that the function has a complete guard, so all its code is known."""
    with blaming(function, name, is_mask):
        if has_torch():
            import rapt._trace.torch.watch as watch

            tape = watch.new_tape(is_mask, device)
            run = functools.partial(watch.call, function, is_guarded)
        else:
            tape, run = Tape(is_mask, device, PlainStandIn), functools.partial(function)
        tape.may_change_arrays = not is_guarded
        try:
            return finish(tape, run(*as_seen(stand_ins(tape), in_float64)))
        except Exception as error:
            if not _was_raised_in_jax(error):
                raise
            raise UnsupportedError(_USES_JAX).with_traceback(error.__traceback__) from error
