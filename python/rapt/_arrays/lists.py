"""Short arrays, written as lists."""

from typing import Any

import numpy as np

from rapt._arrays import torch as tensors
from rapt._errors import ArgumentError


def check_constant(name: str, value: Any) -> None:
    """Turning a tensor into numbers, alone or in a list, would lose its derivative."""
    if isinstance(value, (list, tuple)):
        for item in value:
            if not isinstance(item, (int, float)):
                check_constant(name, item)
    elif tensors.is_tensor(value):
        tensors.library.check_constant(name, value)


def _is_integral(value: Any) -> bool:
    """Asks the items, since torch.compile cannot ask a NumPy array for its type."""
    if isinstance(value, (list, tuple, range)):
        return all(_is_integral(item) for item in value)
    return isinstance(value, (int, np.integer)) and not isinstance(value, bool)


def from_list(name: str, value: Any, empty_type: type) -> Any:
    """Lets a short array be written as a list."""
    if not isinstance(value, (list, tuple, range)):
        return value
    check_constant(f"an item of {name}", value)
    try:
        array = np.asarray(value)
    except (OverflowError, TypeError, ValueError) as error:
        raise ArgumentError(f"{name} is not a regular list of numbers: {error}") from None
    is_widened = array.size == 0 or (empty_type is float and _is_integral(value))
    return array.astype(empty_type) if is_widened else array
