"""Counts the attention calls that the drop-ins serve in this process."""

import os
import threading

_lock = threading.Lock()
_served = {"flash_attn": 0, "flex": 0, "sdpa": 0}


def served(drop_in: str) -> bool:
    """Count one call. Under `torch.compile` a call counts when it is traced, not at each replay."""
    with _lock:
        _served[drop_in] += 1
    return True


# The mark of `torch.compiler.assume_constant_result`, which would import all of Dynamo. Dynamo
# then runs the function as it traces and keeps only the result, so no graph guards on a count.
served._dynamo_marked_constant = True  # type: ignore[attr-defined]


def counts() -> dict[str, int]:
    """The calls so far, by drop-in. A forked child starts from zero."""
    with _lock:
        return dict(_served)


def _start_afresh() -> None:
    global _lock
    # Another thread of the parent may have held the old one.
    _lock = threading.Lock()
    _served.update(dict.fromkeys(_served, 0))


os.register_at_fork(after_in_child=_start_afresh)
