"""The memory of a PagedCache."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rapt._cache import attention_cached, write_cache
from rapt._errors import OutOfMemoryError

# Rows of keys then start on cache lines, and no vector load straddles two.
_ALIGNMENT_BYTES = 64


def is_torch_type(dtype: object) -> bool:
    return isinstance(dtype, getattr(sys.modules.get("torch"), "dtype", ()))


@dataclass(frozen=True)
class Geometry:
    layers: int
    pages: int
    kv_heads: int
    page_size: int
    head_size: int
    value_size: int
    value_in_key: bool
    dtype: Any


def _allocate(shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """The system provides the memory only as it is written."""
    size = math.prod(shape)
    try:
        memory = np.zeros(size + _ALIGNMENT_BYTES, np.uint8)
    except (MemoryError, ValueError) as error:
        raise OutOfMemoryError(
            f"there is not enough memory for {size:,} bytes of cache; expected fewer pages"
        ) from error
    first = -memory.ctypes.data % _ALIGNMENT_BYTES
    return memory[first : first + size].reshape(shape)


class Storage:
    """Head-major pages, so that one head's keys stream from one stretch of each page."""

    def __init__(self, geometry: Geometry, scales: list[dict[str, Any]]) -> None:
        """`scales` has each layer's keywords."""
        self.geometry = g = geometry
        self._scales = scales
        self._is_torch = is_torch_type(g.dtype)
        sizes = [g.head_size] if g.value_in_key else [g.head_size, g.value_size]
        rows = (g.layers, g.pages, g.kv_heads, g.page_size)
        self._bytes = [_allocate((*rows, size * g.dtype.itemsize)) for size in sizes]

        keys = self.in_kind(self._bytes[0]).view(g.dtype)
        values = self.in_kind(self._bytes[-1]).view(g.dtype)[..., : g.value_size]
        self._heads_first = list(zip(keys, values, strict=True))
        self._tokens_first = [(k.swapaxes(1, 2), v.swapaxes(1, 2)) for k, v in self._heads_first]

    def __reduce__(self) -> tuple[Any, ...]:
        # Copied one by one, the views would no longer share their memory.
        return Storage, (self.geometry, self._scales), self._bytes

    def __setstate__(self, contents: list[NDArray[np.uint8]]) -> None:
        for own, other in zip(self._bytes, contents, strict=True):
            own[...] = other

    def in_kind(self, array: NDArray[Any]) -> Any:
        """A view that is of the caller's library."""
        return sys.modules["torch"].from_numpy(array) if self._is_torch else array

    def check(self) -> None:
        """Has C++ judge the type, the sizes and the scales now, by calls that have no tokens."""
        g = self.geometry
        query_type = np.float64 if g.dtype.itemsize == 8 else np.float32
        k, v = (
            self.in_kind(np.empty((0, g.kv_heads, size), query_type))
            for size in (g.head_size, g.value_size)
        )
        for layer in range(g.layers):
            self.write(layer, k, v, [], "bshd")
        self.attend(0, k, [0], cu_seqlens_q=[0, 0])

    def copy_page(self, source: int, target: int) -> None:
        for memory in self._bytes:
            # One layer at a time, since NumPy would take the two for overlapping, and copy twice.
            for pages in memory:
                pages[target] = pages[source]

    def _caches(self, layer: int, layout: Any) -> tuple[Any, Any]:
        return (self._heads_first if layout == "bhsd" else self._tokens_first)[layer]

    def write(self, layer: int, k: Any, v: Any, slots: Any, layout: Any) -> None:
        write_cache(*self._caches(layer, layout), k, v, slots, layout=layout, **self._scales[layer])

    def attend(self, layer: int, q: Any, lengths: Any, **options: Any) -> Any:
        k_cache, v_cache = self._caches(layer, options.get("layout"))
        return attention_cached(q, k_cache, v_cache, lengths, **self._scales[layer], **options)
