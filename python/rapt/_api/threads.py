"""Which threads a call runs on."""

from rapt import _native, _scalars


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
    return _native.Threads().count
