"""Runs a diverted function on Rapt, or leaves it to PyTorch and counts that."""

from collections.abc import Callable
from typing import Any

import torch

from rapt.compat import _count
from rapt.compat._reroute import checkpoints, obstacles

Function = Callable[..., Any]

# A function that meets a stand-in where it needs a tensor may fail in Python's own ways too.
REFUSALS = (*obstacles.REFUSALS, AttributeError, TypeError)


def attend(
    drop_in: str,
    ours: Function,
    pytorchs: Function,
    reason: str | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """`reason` is the obstacle that could be seen beforehand, if any."""

    def leave(reason: str) -> Any:
        results = pytorchs(*args, **kwargs)
        _count.left(drop_in, reason)
        return results

    if reason is not None:
        return leave(reason)
    if torch.compiler.is_dynamo_compiling():
        return ours(*args, **kwargs)
    if checkpoints.repeats_pytorchs_call():
        return leave(obstacles.REPEATED)
    try:
        return ours(*args, **kwargs)
    except REFUSALS as error:
        # Should PyTorch refuse too, as it does much on a CPU, both errors are shown.
        return leave(obstacles.of_error(error, has_functions=drop_in == "flex"))
