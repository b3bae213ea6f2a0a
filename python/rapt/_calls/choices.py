"""The rows and heads that `weights` is asked for."""

from typing import Any

import numpy as np

from rapt import _scalars
from rapt._arrays import host_view, is_array
from rapt._errors import ArgumentError, ArgumentTypeError, wrong_type

_CHOICES = "an integer, a slice, a range, or a list or an array of integers"


def normal_choice(name: str, choice: Any) -> Any:
    """None, an array, or a slice, range or list of plain integers. torch.compile traces this."""
    if choice is None or is_array(choice):
        return choice
    if isinstance(choice, slice):
        start, stop, step = [
            None if part is None else _scalars.integer(f"the {role} of {name}", part)
            for role, part in (
                ("start", choice.start),
                ("stop", choice.stop),
                ("step", choice.step),
            )
        ]
        if step == 0:
            raise ArgumentError(f"the step of {name} is 0; expected any other integer")
        return slice(start, stop, step)
    if isinstance(choice, range):
        if max(abs(choice.start), abs(choice.stop)) >= 2**62:
            raise ArgumentError(f"{name} is {choice}, which reaches past any array")
        return choice
    if isinstance(choice, (list, tuple)):
        label = f"an item of {name}"
        return [_scalars.integer(label, item) for item in choice]
    if isinstance(choice, bool) or not (isinstance(choice, int) or hasattr(choice, "__index__")):
        raise wrong_type(name, choice, _CHOICES)
    return [_scalars.integer(name, choice)]


def read_choice(name: str, choice: Any) -> Any:
    """An array becomes a list."""
    if not is_array(choice):
        return choice
    lent = host_view(name, choice)
    if "int" not in lent.dtype:
        raise ArgumentTypeError(f"{name} is {lent.dtype}; expected {_CHOICES}")
    numbers = np.from_dlpack(lent.to_dlpack())
    if numbers.ndim > 1:
        raise ArgumentError(f"{name} has shape {numbers.shape}; expected one axis")
    listed = numbers.reshape(-1).tolist()
    return normal_choice(name, listed) if lent.dtype == "uint64" else listed
