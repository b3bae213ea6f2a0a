"""What Rapt needs from an array library."""

from abc import ABC, abstractmethod
from typing import Any

from rapt import _native
from rapt._errors import OutOfMemoryError, UnsupportedError


class Kind(ABC):
    description: str
    is_differentiable = False

    def __init__(self) -> None:
        self.lender = _native.Lender(self)

    @abstractmethod
    def view(self, name: str, array: Any) -> _native.Array:
        """Lend the array's memory for reading, or refuse an array that is unsafe to read."""

    @abstractmethod
    def writable_view(self, name: str, array: Any) -> _native.Array:
        """Lend the array's memory for writing."""

    @abstractmethod
    def allocate(self, like: Any, shape: tuple[int, ...], dtype: str) -> tuple[Any, _native.Array]:
        """An uninitialised contiguous array for a result of `like`, and a view of it."""

    def queue(self, like: Any) -> _native.Queue | None:
        """Where a call on `like` is queued, or None if it lies on the CPU."""
        return None

    def kept_copy(self, data: Any, like: Any) -> _native.Array:
        """A copy, on the GPU of `like`, of bytes that never change. It lasts as long as they do."""
        raise wrong_device("q", "a GPU")

    def float8_bits(self, name: str, array: Any) -> Any:
        """A uint8 view of a float8_e4m3fn array, or None for any other."""
        return None

    def adopt(self, like: Any, array: Any, view: _native.Array) -> Any:
        """What the caller gets for an array from `allocate`, once it has been written."""
        return array

    def check_constant(self, name: str, array: Any) -> None:  # noqa: B027 (most arrays are)
        """Refuse an array that needs a derivative, in a call whose result can carry none."""

    def mark_written(self, array: Any) -> None:  # noqa: B027 (most libraries keep no such record)
        """Tell the library that a caller's array has changed."""


def wrong_device(name: str, device: object) -> UnsupportedError:
    return UnsupportedError(
        f"{name} is on {device}; expected cpu or cuda, as Rapt has no kernels for that device"
    )


def no_memory(shape: tuple[int, ...], dtype: str) -> OutOfMemoryError:
    return OutOfMemoryError(f"there is not enough memory for a {dtype} out of shape {shape}")
