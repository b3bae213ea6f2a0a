"""Checks the arguments of masks, in plain Python that torch.compile can trace."""

import sys
from typing import Any

import numpy as np

from rapt import _scalars
from rapt._arrays import (
    from_list,
    has_values,
    is_array,
    is_intercepted,
    is_on_gpu,
    is_tensor,
    is_tracer,
    view,
)
from rapt._errors import ArgumentError, ArgumentTypeError, wrong_type

BOOL = ("bool",)
INTEGERS = ("int64", "int32", "int16", "int8", "uint32", "uint16", "uint8")


def count(least: int, name: str, value: Any, otherwise: str = "") -> Any:
    """An integer. One that is given as an array stays one, and is read at each use."""
    is_scalar = is_array(value) and getattr(value, "ndim", None) == 0
    if is_scalar and (is_intercepted() or is_tracer(value)):
        return array(name, value, INTEGERS, {0: "()"})
    number = _scalars.at_least(least, name, value, otherwise)
    if not is_array(value):
        return number
    if str(getattr(value, "dtype", "")).endswith("uint64") and number < 2**63:
        # No table is of uint64, and a view follows changes as the array would.
        value = value.view(sys.modules["torch"].int64 if is_tensor(value) else np.int64)
    return array(name, value, INTEGERS, {0: "()", 1: "(1,)"})


def side(name: str, value: object) -> Any:
    return None if value is None else count(0, name, value, ", or None for an open side")


def array(name: str, value: Any, types: tuple[str, ...], shapes: dict[int, str]) -> Any:
    """A NumPy array, a tensor, a tracer or an array on a GPU. `shapes` describes each rank."""
    value = from_list(name, value, bool if types == BOOL else int)
    if not is_array(value):
        raise wrong_type(name, value, f"an array of {' or '.join(shapes.values())}")
    if _scalars.is_compiling():
        # torch.compile cannot ask a NumPy array for its type.
        value = sys.modules["torch"].as_tensor(value)
    if is_tensor(value) or is_tracer(value):
        dtype = str(value.dtype).removeprefix("torch.")
    else:
        lent = view(name, value)
        dtype = lent.dtype
        if not isinstance(value, np.ndarray) and not is_on_gpu(value):
            value = lent.to_numpy()
    if dtype not in types:
        expected = "bool" if types == BOOL else "an integer type other than uint64"
        raise ArgumentTypeError(f"{name} is {dtype}; expected {expected}")
    if value.ndim not in shapes:
        expected = " or ".join(shapes.values())
        raise ArgumentError(f"{name} has shape {tuple(value.shape)}; expected {expected}")
    return value


def is_number(value: object) -> bool:
    return not isinstance(value, (list, tuple, range)) and not is_array(value)


def check_counts(name: str, values: Any, most: int | None = None) -> None:
    """The values of a graph, or of another device, are not there to be checked."""
    if is_tensor(values) and (is_intercepted() or not values.is_cpu or not has_values(values)):
        return
    if is_on_gpu(values) or is_tracer(values):
        return
    counts = view(name, values).to_numpy()
    wrong = counts[counts < 0 if most is None else (counts < 0) | (counts > most)]
    if wrong.size:
        expected = "0 or more" if most is None else f"0 to {most}"
        raise ArgumentError(f"{name} holds {wrong[0]}; expected {expected}")


def lengths(name: str, value: Any) -> Any:
    """One length, or one for each sequence."""
    if is_number(value):
        return _scalars.at_least(0, name, value)
    value = array(name, value, INTEGERS, {0: "()", 1: "(B,)"})
    check_counts(name, value)
    return value
