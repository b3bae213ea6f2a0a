"""NumPy arrays. Their bfloat16 comes from ml_dtypes, and crosses as 16-bit integers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rapt import _native
from rapt._arrays.kind import Kind, no_memory
from rapt._errors import ArgumentError, ArgumentTypeError


def _is_expressible(array: NDArray[Any]) -> bool:
    """Whether DLPack can describe it: it has no swapped bytes, and no stride of half an element."""
    size = max(array.itemsize, 1)
    return array.dtype.isnative and (
        array.flags.c_contiguous or all(stride % size == 0 for stride in array.strides)
    )


def _lend(name: str, array: NDArray[Any]) -> _native.Array:
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise ArgumentTypeError(
            f"{name} is a masked array, whose mask would be lost; expected a plain array"
        )
    if array.dtype.type.__name__ == "bfloat16":
        return _native.from_bfloat16_bits(name, array.view(np.uint16))
    return _native.from_array(name, array)


def allocate_bits(shape: tuple[int, ...], dtype: str) -> tuple[NDArray[Any], _native.Array]:
    """An array and its view. For bfloat16, which NumPy alone lacks, the array holds integers."""
    is_bfloat16 = dtype == "bfloat16"
    try:
        array = np.empty(shape, np.uint16 if is_bfloat16 else dtype)
    except (MemoryError, ValueError) as error:
        raise no_memory(shape, dtype) from error
    return array, (_native.from_bfloat16_bits if is_bfloat16 else _native.from_array)("out", array)


class NumPyKind(Kind):
    description = "a NumPy array"

    def __init__(self) -> None:
        self.lender = _native.NumPyLender(self, np.ndarray, np.empty)

    def view(self, name: str, array: NDArray[Any]) -> _native.Array:
        if not _is_expressible(array):
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        return _lend(name, array)

    def writable_view(self, name: str, array: NDArray[Any]) -> _native.Array:
        if not array.flags.writeable:
            raise ArgumentError(f"{name} is read-only; expected a writable array")
        if not _is_expressible(array):
            raise ArgumentError(
                f"{name} has type {array.dtype.str} and byte strides {array.strides}; "
                "expected native byte order and strides of whole elements"
            )
        return _lend(name, array)

    def float8_bits(self, name: str, array: NDArray[Any]) -> NDArray[np.uint8] | None:
        return array.view(np.uint8) if array.dtype.type.__name__ == "float8_e4m3fn" else None

    def allocate(
        self, like: NDArray[Any], shape: tuple[int, ...], dtype: str
    ) -> tuple[NDArray[Any], _native.Array]:
        array, view = allocate_bits(shape, dtype)
        return array.view(like.dtype.type) if dtype == "bfloat16" else array, view
