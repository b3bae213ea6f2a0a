"""Checks the arguments of masks, in plain Python that torch.compile can trace."""

import sys
from typing import Any

import numpy as np

from rapt import _scalars
from rapt._arrays import (
    from_list,
    has_values,
    host_view,
    is_array,
    is_intercepted,
    is_on_gpu,
    is_tensor,
    view,
)
from rapt._errors import ArgumentError, ArgumentTypeError

BOOL = ("bool",)
INTEGERS = ("int64", "int32", "int16", "int8", "uint32", "uint16", "uint8")


def side(name: str, value: object) -> int | None:
    if value is None:
        return None
    return _scalars.at_least(0, name, value, ", or None for an open side")


def array(name: str, value: Any, types: tuple[str, ...], shapes: dict[int, str]) -> Any:
    """A NumPy array, a tensor, or an array on a GPU. `shapes` describes each allowed rank."""
    value = from_list(name, value, bool if types == BOOL else int)
    if not is_array(value):
        raise _scalars.wrong_type(name, value, f"an array of {' or '.join(shapes.values())}")
    if _scalars.is_compiling():
        # torch.compile cannot ask a NumPy array for its type.
        value = sys.modules["torch"].as_tensor(value)
    if is_tensor(value):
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
    if is_on_gpu(values):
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


def numbered(name: str, value: Any) -> Any:
    """The number of each token's document, from their lengths.

    Their sum is a size, so reading lengths that lie on a GPU waits for it.
    """
    counts = array(name, value, INTEGERS, {1: "(documents,)"})
    if is_on_gpu(counts) and not is_tensor(counts):
        counts = host_view(name, counts).to_numpy()
    # A negative length would stop the GPU with an assertion.
    is_readable = is_on_gpu(counts) and not is_intercepted() and has_values(counts)
    check_counts(name, counts.cpu() if is_readable else counts)
    if not is_tensor(counts):
        return np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    # In compiled code, a list still gives a shape that does not depend on data.
    total = None if is_array(value) else sum(value)
    return sys.modules["torch"].repeat_interleave(counts.long(), output_size=total)
