"""Evaluates an expression on numbers and NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rapt import _native
from rapt._arrays import host_view, kind_of
from rapt._errors import ArgumentError, ArgumentTypeError

# These are in the order of a score function's parameters. A mask function lacks the first.
ARGUMENTS = ("score", "batch", "head", "query", "key")


def check_count(text: str, arguments: Sequence[Any]) -> None:
    if len(arguments) == 4 and "score" in text:
        raise ArgumentTypeError("a score function is given 4 arguments; expected 5")


def evaluate(text: str, tables: Sequence[Any], arguments: Sequence[Any]) -> NDArray[Any]:
    """A mask's answers are bools. A score function's are float64 if the scores are."""
    check_count(text, arguments)
    arrays = [np.asarray(x) for x in arguments]
    for name, array in zip(ARGUMENTS[1:], arrays[-4:], strict=True):
        if array.dtype.kind not in "iu":
            raise ArgumentTypeError(f"{name} is {array.dtype}; expected an integer")
    try:
        shape = np.broadcast_shapes(*(array.shape for array in arrays))
    except ValueError:
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise ArgumentError(f"the arguments have shapes {shapes}, which do not broadcast") from None

    def lent(array: NDArray[Any], dtype: Any) -> _native.Array:
        return _native.from_array("argument", np.broadcast_to(np.array(array, dtype), shape))

    is_mask = len(arrays) == 4
    dtype = "bool" if is_mask else "float64" if arrays[0].dtype == np.float64 else "float32"
    answers = np.empty(shape, dtype)
    for table in () if is_mask else tables:
        kind_of("a table", table).check_constant("a table", table)
    _native.evaluate(
        _native.Function(text, [host_view("a table", table) for table in tables]),
        None if is_mask else lent(arrays[0], dtype),
        [lent(array, np.int64) for array in arrays[-4:]],
        _native.from_array("out", answers),
    )
    return answers
