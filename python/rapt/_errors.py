"""Rapt's errors. Each is also the built-in that a caller would expect."""


class Error(Exception):
    """The base of every error that Rapt raises.

    An error comes before anything is written, unless only a kernel can find it: see `rapt.check`.
    """

    __module__ = "rapt"


class ArgumentError(Error, ValueError):
    """An argument has the wrong shape, value, device or memory."""

    __module__ = "rapt"


class KernelFaultError(ArgumentError):
    """A GPU's kernel has found a wrong argument, which may be one of an earlier call."""


class ArgumentTypeError(Error, TypeError):
    """An argument, or its elements, have the wrong type."""

    __module__ = "rapt"


class TableIndexError(Error, IndexError):
    """A mask or score function read a table out of range, and the answer needed that value.

    For a score function only the kernel can tell, so `out` may have been written.
    """

    __module__ = "rapt"


class BackendError(Error, RuntimeError):
    """The back end that was asked for is unknown, or cannot run this call on this machine."""

    __module__ = "rapt"


class UnsupportedError(Error, NotImplementedError):
    """The call is meaningful, but Rapt does not implement it."""

    __module__ = "rapt"


class OutOfMemoryError(Error, MemoryError, RuntimeError):
    """A result or a workspace could not be allocated. NumPy and PyTorch differ on the built-in."""

    __module__ = "rapt"


def wrong_type(name: str, value: object, expected: str) -> ArgumentTypeError:
    return ArgumentTypeError(f"{name} is of type {type(value).__name__}; expected {expected}")
