"""The memory of a PagedCache."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rapt._api.cache import attention_cached, write_cache
from rapt._errors import OutOfMemoryError

# Rows of keys then start on cache lines, and no vector load straddles two.
_ALIGNMENT_BYTES = 64

# In place of a layer's scale: each write finds one for each token and KV head.
FOUND = "found"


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
    gpu: Any = None  # A torch.device, unless the pages lie on the CPU.


class Storage:
    """Head-major pages, so that one head's keys stream from one stretch of each page."""

    def __init__(self, geometry: Geometry, scales: list[dict[str, Any]]) -> None:
        """`scales` has each layer's keywords."""
        self.geometry = g = geometry
        self.scales, self.is_torch = scales, is_torch_type(g.dtype)
        sizes = [g.head_size] if g.value_in_key else [g.head_size, g.value_size]
        rows = (g.layers, g.pages, g.kv_heads, g.page_size)
        self._bytes = [self._allocate((*rows, size * g.dtype.itemsize)) for size in sizes]

        keys = self.in_kind(self._bytes[0]).view(g.dtype)
        values = self.in_kind(self._bytes[-1]).view(g.dtype)[..., : g.value_size]
        k_scales = self._keep_scales("k_scale")
        is_shared = g.value_in_key and scales[0]["k_scale"] is scales[0]["v_scale"] is FOUND
        v_scales = k_scales if is_shared else self._keep_scales("v_scale")
        self._heads_first = list(zip(keys, values, k_scales, v_scales, strict=True))
        self._tokens_first = [
            tuple(x if x is None or x.ndim == 1 else x.swapaxes(1, 2) for x in layer)
            for layer in self._heads_first
        ]

    def _keep_scales(self, name: str) -> list[Any]:
        """Each layer's. Token scales lie in pages too, and so are copied and saved with them."""
        g, given = self.geometry, [layer[name] for layer in self.scales]
        if given[0] is not FOUND:
            return [None if x is None else self.in_kind(x.copy()) for x in given]
        self._bytes.append(self._allocate((g.layers, g.pages, g.kv_heads, g.page_size, 4)))
        float32 = sys.modules["torch"].float32 if self.is_torch else np.float32
        return list(self.in_kind(self._bytes[-1]).view(float32)[..., 0])

    def __setstate__(self, contents: list[Any]) -> None:
        """Pickles without a version hold a Storage, with all of its pages."""
        self.load(slice(None), contents)

    def save(self, pages: list[int]) -> list[Any]:
        """A copy of the bytes of some pages."""
        return [memory[:, pages] for memory in self._bytes]

    def load(self, pages: list[int] | slice, contents: list[Any]) -> None:
        for own, other in zip(self._bytes, contents, strict=True):
            own[:, pages] = other

    def _allocate(self, shape: tuple[int, ...]) -> Any:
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

    def in_kind(self, array: Any) -> Any:
        """A view that is of the caller's library."""
        return sys.modules["torch"].from_numpy(array) if self.is_torch else array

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
        self.attend(0, k, [0], None, [0, 0], {})

    def copy_page(self, source: int, target: int, slots: int) -> None:
        for memory in self._bytes:
            # One layer at a time, since NumPy would take the two for overlapping, and copy twice.
            for pages in memory:
                pages[target, :, :slots] = pages[source, :, :slots]

    def write(self, layer: int, k: Any, v: Any, slots: Any, layout: Any) -> None:
        caches = self._heads_first if layout == "bhsd" else self._tokens_first
        k_cache, v_cache, k_scale, v_scale = caches[layer]
        write_cache(k_cache, v_cache, k, v, slots, layout=layout, k_scale=k_scale, v_scale=v_scale)

    def attend(
        self, layer: int, q: Any, lengths: Any, table: Any, offsets: Any, options: dict[str, Any]
    ) -> Any:
        caches = self._heads_first if options.get("layout") == "bhsd" else self._tokens_first
        k_cache, v_cache, k_scale, v_scale = caches[layer]
        return attention_cached(
            q, k_cache, v_cache, lengths, page_table=table, cu_seqlens_q=offsets,
            k_scale=k_scale, v_scale=v_scale, **options,
        )  # fmt: skip


class GpuStorage(Storage):
    """Pages in tensors on a GPU. All of their work is queued on PyTorch's current stream."""

    def __init__(self, geometry: Geometry, scales: list[dict[str, Any]]) -> None:
        # A tensor that was made in inference mode could not be written outside it.
        with sys.modules["torch"].inference_mode(False):
            super().__init__(geometry, scales)

    def _allocate(self, shape: tuple[int, ...]) -> Any:
        from rapt._arrays.torch.kind import failed_allocation

        torch = sys.modules["torch"]
        like = torch.empty(0, dtype=torch.uint8, device=self.geometry.gpu)
        try:
            return like.new_zeros(shape)
        except (MemoryError, RuntimeError) as error:
            raise failed_allocation(like, shape, "uint8", error) from error

    def in_kind(self, array: Any) -> Any:
        if not isinstance(array, np.ndarray):
            return array
        tensor = super().in_kind(array)
        if not self.is_cuda:
            # Scales stay on the host, since the device may lack their type.
            return tensor if array.dtype == np.float64 else tensor.to(self.geometry.gpu)
        from rapt._arrays.torch.uploads import send

        return send("a PagedCache's bookkeeping", tensor, self.geometry.gpu)

    @property
    def is_cuda(self) -> bool:
        return bool(self.geometry.gpu.type == "cuda")

    def check(self) -> None:
        """Kernels would find a bad scale only later, so one page on the CPU is judged instead."""
        Storage(replace(self.geometry, pages=1, gpu=None), self.scales).check()

    def load(self, pages: list[int] | slice, contents: list[Any]) -> None:
        # torch.load's map_location may have put the contents elsewhere.
        super().load(pages, [part.to(self.geometry.gpu) for part in contents])

    def copy_page(self, source: int, target: int, slots: int) -> None:
        for memory in self._bytes:
            memory[:, target, :, :slots] = memory[:, source, :, :slots]
