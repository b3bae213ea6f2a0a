"""Which threads a call runs on."""

import os
import sys
from collections.abc import Callable

from rapt import _native, _scalars

# torch.get_num_threads, once PyTorch's threads have been borrowed.
_torch_count: Callable[[], int] | None = None


def current() -> _native.Threads:
    """The threads for a call made now, from this thread."""
    return _native.Threads(torch_count())


def torch_count() -> int:
    """PyTorch's count for this thread, or 0 if it has not been imported."""
    global _torch_count
    if _torch_count is None:
        torch = sys.modules.get("torch")
        # PyTorch lacks the function while it is still being imported.
        if torch is None or not hasattr(torch, "get_num_threads"):
            return 0
        _native.borrow_threads(os.fsencode(torch._C.__file__ or ""))
        _torch_count = torch.get_num_threads
    # OpenMP's count belongs to each thread, so it is read afresh.
    return _torch_count()


def set_num_threads(n: int | None) -> None:
    """Set how many threads a call may use, for the whole process. None restores the default.

    The count never changes a result.
    """
    _native.set_num_threads(None if n is None else _scalars.integer("the thread count n", n))


def get_num_threads() -> int:
    """How many threads a call may use.

    Unless set, it is PyTorch's count if PyTorch has been imported, and otherwise OMP_NUM_THREADS.
    Either is capped by the CPUs that the process may use.
    """
    return current().count
