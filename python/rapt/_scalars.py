"""Turns scalar arguments into plain Python values. C++ checks the ranges of its own options."""

import operator
import sys
from typing import Any, cast

import numpy as np

from rapt._arrays.lists import check_constant
from rapt._errors import ArgumentError, wrong_type

_INT64_MAX = 2**63 - 1


def flag(name: str, value: Any) -> bool:
    if type(value) is bool or type(value) is getattr(sys.modules.get("torch"), "SymBool", None):
        # While PyTorch traces, a comparison of lengths is a symbol, and a branch settles it.
        return True if value else False  # noqa: SIM210
    if isinstance(value, (int, np.bool_, np.integer)) and value in (0, 1):
        return bool(value)
    raise wrong_type(name, value, "True or False")


def _index(name: str, value: Any) -> int:
    # While PyTorch traces, a length is a symbol, which operator.index would pin to its value.
    if type(value) is int or type(value) is getattr(sys.modules.get("torch"), "SymInt", None):
        return cast(int, value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise wrong_type(name, value, "an integer")
    try:
        return operator.index(value)
    except TypeError:
        raise wrong_type(name, value, "an integer") from None


def is_compiling() -> bool:
    """Whether Dynamo is tracing this code, as opposed to Python running it."""
    compiler = getattr(sys.modules.get("torch"), "compiler", None)
    return compiler is not None and compiler.is_dynamo_compiling()


def _may_be_symbol(value: int) -> bool:
    """Comparing one would bound the lengths that a graph serves. Under Dynamo its type is int."""
    return type(value) is not int or is_compiling()


def integer(name: str, value: Any) -> int:
    """An int, saturated to 64 bits: a window that wide is open, and anything else is refused."""
    number = value if type(value) is int else _index(name, value)
    if _may_be_symbol(number) or -_INT64_MAX <= number <= _INT64_MAX:
        return number
    return _INT64_MAX if number > 0 else -_INT64_MAX


def at_least(least: int, name: str, value: Any, otherwise: str = "") -> int:
    number = integer(name, value)
    if number < least:
        raise ArgumentError(f"{name} is {value}; expected {least} or more{otherwise}")
    return number


def extents(name: str, value: Any, axes: int) -> tuple[int, ...]:
    """A positive size for each axis, given as that or as one for all."""
    if not isinstance(value, (tuple, list)):
        return (at_least(1, name, value),) * axes
    if len(value) != axes:
        raise ArgumentError(f"{name} is {value!r}; expected {axes} numbers, one for each axis")
    return tuple(at_least(1, f"{name}[{axis}]", value[axis]) for axis in range(axes))


def seed(name: str, value: Any) -> int:
    """The signed integer with the same 64 bits. Saturating would give many seeds one mask."""
    bits = _index(name, value)
    if not -_INT64_MAX - 1 <= bits < 2**64:
        raise ArgumentError(f"{name} is {bits}; expected an integer of at most 64 bits")
    return bits - 2**64 if bits > _INT64_MAX else bits


def real(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    check_constant(name, value)
    is_number = hasattr(value, "__float__") and getattr(value, "ndim", 0) == 0
    if not is_number or isinstance(value, (bool, complex, str, bytes)):
        raise wrong_type(name, value, "a real number")
    try:
        return float(value)
    except (OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{name} is not a usable real number: {error}") from None


def _is_sequence(value: object) -> bool:
    """An array of one axis is one, and so is a list from a library for configuration files."""
    is_indexable = hasattr(value, "__getitem__") and hasattr(value, "__len__")
    return (
        is_indexable
        and getattr(value, "ndim", 1) == 1
        and not isinstance(value, (str, bytes, dict))
    )


def sides(name: str, value: Any) -> tuple[int, int]:
    """An open side becomes the widest one."""
    if not isinstance(value, (tuple, list)) and not _is_sequence(value):
        raise wrong_type(name, value, "(left, right), each an integer or None")
    if len(value) != 2:
        raise ArgumentError(f"{name} is {value!r}; expected two sides, (left, right)")
    left, right = value[0], value[1]
    return (
        _INT64_MAX if left is None else integer(f"{name}[0]", left),
        _INT64_MAX if right is None else integer(f"{name}[1]", right),
    )


def layout(name: str, value: object) -> str:
    if not isinstance(value, str) or value not in ("bshd", "bhsd"):
        raise ArgumentError(f"{name} is {value!r}; expected 'bshd' or 'bhsd'")
    return value


def backend_name(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise wrong_type(name, value, "the name of a back end")
    return value
