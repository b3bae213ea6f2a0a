"""Lets a traced value index an array whose own indexing cannot be intercepted."""

import sys
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rapt._arrays import is_on_gpu, is_tensor, is_tracer, kind_of
from rapt._arrays.lists import check_constant
from rapt._errors import ArgumentTypeError
from rapt._scalars import is_compiling


class _Contents(threading.local):
    """A trace that has looked at the contents of an array holds for those contents only."""

    were_read = False


contents = _Contents()


class Table:
    """An array that mask and score functions can index. Any other index goes to the array."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    def __len__(self) -> int:
        return len(self.array)

    def __repr__(self) -> str:
        contents.were_read = True
        return f"rapt.table({self.array!r})"

    def __eq__(self, other: object) -> bool:
        # Python would answer False, which a function would take for a constant.
        if other is not self and isinstance(other, (int, float, list, tuple, Table)):
            raise ArgumentTypeError(
                "a table is compared before it is indexed; expected rapt.table(array)[i] == x, "
                "with the index () for a scalar, or rapt.table(array == x)"
            )
        return NotImplemented

    __hash__ = object.__hash__

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        contents.were_read = True
        return np.array(self.array, dtype) if copy else np.asarray(self.array, dtype)

    def __getitem__(self, index: Any) -> Any:
        items = index if isinstance(index, tuple) else (index,)
        if is_compiling():
            from rapt._arrays.torch import inputs

            return _beside(items, inputs.as_tensor("a table", self.array))[index]
        for item in items:
            if hasattr(item, "read_from"):
                return item.read_from(self.array, index)
        contents.were_read = True
        if any(is_tensor(item) for item in items):
            # PyTorch takes no negative strides.
            array = self.array.copy() if isinstance(self.array, np.ndarray) else self.array
            return _beside(items, sys.modules["torch"].as_tensor(array))[index]
        if any(is_tracer(item) for item in items):
            return sys.modules["jax.numpy"].asarray(self.array)[index]
        part = self.array[index]
        is_row = part.ndim > 0 and not any(isinstance(item, np.ndarray) for item in items)
        return Table(part) if is_row else part


def _beside(indices: tuple[Any, ...], tensor: Any) -> Any:
    """Indices on a GPU cannot index a tensor on the CPU, unless they are scalars."""
    for index in indices:
        if is_tensor(index) and is_on_gpu(index) and index.ndim > 0:
            return tensor.to(index.device, non_blocking=index.is_cuda)
    return tensor


def table(array: Any) -> Any:
    """Makes an array readable by a mask or score function: `rapt.table(documents)[q_idx]`.

    NumPy cannot be indexed by a traced value, and nor can a list. The array is not copied.
    A PyTorch tensor needs no help, and is returned as it is.
    """
    if isinstance(array, Table) or is_tensor(array):
        return array
    if isinstance(array, np.ndarray) or is_on_gpu(array) or is_tracer(array):
        return Table(array)
    if isinstance(array, (list, tuple, range, np.generic)):
        check_constant("an item of array", array)
        return Table(np.asarray(array))
    lent = kind_of("array", array).view("array", array)
    return Table(np.asarray(array) if lent.dtype == "bfloat16" else np.from_dlpack(array))
