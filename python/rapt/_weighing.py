"""The arguments of `weights` and `key_weights`, and their way to C++."""

from typing import Any

import numpy as np

from rapt import _native, _scalars
from rapt._api import threads as _threads
from rapt._api.backends import scoped_backend
from rapt._arrays import check_kind, host_view, is_array, kind_of, viewer_for
from rapt._call import Call
from rapt._errors import ArgumentError, ArgumentTypeError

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
        raise _scalars.wrong_type(name, choice, _CHOICES)
    return [_scalars.integer(name, choice)]


def _read_choice(name: str, choice: Any) -> Any:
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


def weigh(call: Call, per_key: bool, rows: Any, heads: Any, out: Any) -> Any:
    """Runs a normalised call whose arrays hold their data. Its v is not read."""
    kind = kind_of("q", call.q)
    check_kind("k", call.k, kind)
    out_view = None
    if out is not None:
        check_kind("out", out, kind)
        out_view = kind.writable_view("out", out)
    result = _native.weigh(
        kind.lender, call.q, call.k, call.native_options(viewer_for(kind)), per_key,
        _read_choice("rows", rows), _read_choice("heads", heads), out_view, call.backend,
        scoped_backend.get(), _threads.current(),
    )  # fmt: skip
    if out is None:
        return result
    kind.mark_written(out)
    return out
