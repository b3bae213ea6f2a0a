"""The element types, held in plain NumPy arrays so that every contender gets the same bits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class DType:
    name: str
    size_bytes: int
    tolerance: float  # In the unit of `check.Expected`.
    narrow: Callable[[Array], Array]  # From float32 to the stored form.
    widen: Callable[[Array], Array]  # And back.


def _to_float32(values: Array) -> Array:
    return values.astype(np.float32, copy=False)


def _to_float16(values: Array) -> Array:
    return values.astype(np.float16)


# NumPy has no bf16, so it is stored as its bits: the upper half of a float32.
def _to_bfloat16_bits(values: Array) -> Array:
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def _from_bfloat16_bits(bits: Array) -> Array:
    return (bits.astype(np.uint32) << 16).view(np.float32)


# The 16-bit tolerances are eight times the type's epsilon. fp32's allows for long sums and a fast
# exponential, and still refuses a kernel that computes in 16 bits.
FP32 = DType("fp32", 4, 2.0**-13, _to_float32, _to_float32)
BF16 = DType("bf16", 2, 2.0**-4, _to_bfloat16_bits, _from_bfloat16_bits)
FP16 = DType("fp16", 2, 2.0**-7, _to_float16, _to_float32)

DTYPES = {dtype.name: dtype for dtype in (FP32, BF16, FP16)}
