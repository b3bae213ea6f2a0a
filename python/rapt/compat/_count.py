"""Counts the attention calls of this process: those served, and those left to PyTorch."""

import os
import threading

_lock = threading.Lock()
_served = {"flash_attn": 0, "flex": 0, "sdpa": 0}
_left: dict[str, int] = {}


def served(drop_in: str) -> bool:
    """Count one call. Under `torch.compile` a call counts when it is traced, not at each replay."""
    with _lock:
        _served[drop_in] += 1
    return True


def left(drop_in: str, reason: str) -> bool:
    """Count one rerouted call that PyTorch ran. The reason is a short phrase, one of a few."""
    name = f"{drop_in}: {reason}"
    with _lock:
        _left[name] = _left.get(name, 0) + 1
    return True


# The mark of `torch.compiler.assume_constant_result`, which would import all of Dynamo. Dynamo
# then runs the function as it traces and keeps only the result, so no graph guards on a count.
served._dynamo_marked_constant = left._dynamo_marked_constant = True  # type: ignore[attr-defined]


def counts() -> dict[str, int]:
    """The calls so far, by drop-in. A forked child starts from zero."""
    with _lock:
        return dict(_served)


def counts_left() -> dict[str, int]:
    """The calls left to PyTorch so far, by drop-in and reason."""
    with _lock:
        return dict(_left)


def _start_afresh() -> None:
    global _lock
    # Another thread of the parent may have held the old one.
    _lock = threading.Lock()
    _served.update(dict.fromkeys(_served, 0))
    _left.clear()


os.register_at_fork(after_in_child=_start_afresh)
