"""The sequences of a PagedCache, and the pages that they hold."""

from __future__ import annotations

import copy
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rapt import _scalars
from rapt._arrays import is_array
from rapt._arrays.kind import wrong_device
from rapt._errors import ArgumentError, ArgumentTypeError, OutOfMemoryError
from rapt._paged.pool import Pool
from rapt._paged.step import CacheStep, Entry
from rapt._paged.storage import Geometry, GpuStorage, Storage, is_torch_type
from rapt._typing import CacheScale

_TYPES = ("float32", "bfloat16", "float16", "float64", "int8", "float8_e4m3fn")


def _cache_type(dtype: Any) -> Any:
    try:
        # NumPy would take None for float64.
        known = dtype if dtype is None or is_torch_type(dtype) else np.dtype(dtype)
    except TypeError:
        known = None
    if str(known).removeprefix("torch.") not in _TYPES:
        expected = f"one of {', '.join(_TYPES)}, from NumPy, ml_dtypes or PyTorch"
        raise ArgumentTypeError(f"dtype is {dtype!r}; expected {expected}")
    return known


def _gpu(device: Any, dtype: Any) -> Any:
    """A torch.device with its number, or None for the CPU."""
    if device is None or str(device) == "cpu":
        return None
    if not is_torch_type(dtype):
        raise ArgumentError(f"device is {device!r}, and dtype is NumPy's; expected a PyTorch type")
    from rapt._torch.block_masks import device_of

    target = device_of(device)
    if target.type not in ("cpu", "cuda"):
        raise wrong_device("the cache", target)
    return None if target.type == "cpu" else sys.modules["torch"].empty(0, device=target).device


def _layer_scales(name: str, scale: Any, geometry: Geometry) -> list[Any]:
    """A copy for each layer, since the meaning of what is stored must not change."""
    if scale is None:
        return [None] * geometry.layers
    shape = geometry.layers, geometry.kv_heads
    try:
        numbers = np.array(scale.tolist() if is_array(scale) else scale, np.float64)
        return list(np.broadcast_to(numbers, shape))
    except (AttributeError, TypeError, ValueError) as error:
        raise ArgumentError(
            f"{name} does not fit ({error}); expected a number, or an array that broadcasts to "
            f"(layers, kv_heads), {shape}"
        ) from None


class PagedCache:
    """The keys and values of many sequences, for all the layers of a model, in one pool of pages.

    Each pass of the model reserves room for its tokens, and then writes and attends in each layer:

        cache = rapt.PagedCache(layers=12, pages=256, kv_heads=12, head_size=64, dtype=q.dtype)
        first, second = cache.add(), cache.add()
        step = cache.reserve({first: 30, second: 1})
        for layer in range(12):
            step.write(layer, k, v)
            out = step.attend(layer, q, causal=True)

    Any error leaves the cache exactly as it was. It has no lock: call it from one thread at a time.

    Args:
        layers: How many layers keep keys and values.
        pages: How many pages there are. One page holds `page_size` tokens for every layer.
        kv_heads: Hk.
        head_size: D.
        dtype: float32, bfloat16, float16, float64, int8 or float8_e4m3fn. A PyTorch type makes a
            cache for tensors, and one of NumPy or ml_dtypes a cache for NumPy arrays.
        page_size: Any number of tokens from 1.
        value_size: Dv. By default, D.
        value_in_key: The values are the first Dv channels of the keys, and take no memory.
        k_scale: A number, or an array that broadcasts to (layers, kv_heads): a key is its stored
            value times this. int8 needs one.
        v_scale: The same for the values. With `value_in_key` it is k_scale.
        device: For a PyTorch type, where the pages lie: the CPU by default, or a GPU. The
            bookkeeping stays on the host, and never waits for a GPU.
    """

    __module__ = "rapt"

    def __init__(
        self,
        *,
        layers: int,
        pages: int,
        kv_heads: int,
        head_size: int,
        dtype: Any,
        page_size: int = 16,
        value_size: int | None = None,
        value_in_key: bool = False,
        k_scale: CacheScale | Sequence[Sequence[float]] | None = None,
        v_scale: CacheScale | Sequence[Sequence[float]] | None = None,
        device: Any = None,
    ) -> None:
        value_size = head_size if value_size is None else value_size
        geometry = Geometry(
            layers=_scalars.at_least(1, "layers", layers),
            pages=_scalars.at_least(1, "pages", pages),
            kv_heads=_scalars.at_least(1, "kv_heads", kv_heads),
            page_size=_scalars.at_least(1, "page_size", page_size),
            head_size=_scalars.at_least(1, "head_size", head_size),
            value_size=_scalars.at_least(1, "value_size", value_size),
            value_in_key=_scalars.flag("value_in_key", value_in_key),
            dtype=_cache_type(dtype),
            gpu=_gpu(device, dtype),
        )
        if geometry.value_in_key:
            if value_size > head_size:
                raise ArgumentError(
                    f"value_size is {value_size}; with value_in_key, "
                    f"expected at most head_size, {head_size}"
                )
            v_scale = k_scale if v_scale is None else v_scale
        scales = zip(
            _layer_scales("k_scale", k_scale, geometry),
            _layer_scales("v_scale", v_scale, geometry),
            strict=True,
        )
        kind = Storage if geometry.gpu is None else GpuStorage
        self._storage = kind(geometry, [{"k_scale": k, "v_scale": v} for k, v in scales])
        self._storage.check()
        self._page_size = geometry.page_size
        self._pool = Pool(geometry.pages)
        self._entries: dict[int, Entry] = {}
        self._added = 0

    def __copy__(self) -> PagedCache:
        # Two caches over one set of sequences would give out the same numbers.
        return copy.deepcopy(self)

    @property
    def free_pages(self) -> int:
        """How many pages no sequence holds."""
        return len(self._pool)

    def length(self, sequence: int) -> int:
        """How many tokens a sequence has, those reserved included."""
        return self._entry(sequence).length

    def add(self) -> int:
        """Start an empty sequence, and return its number. A number is never used again."""
        return self._insert(Entry())

    def reserve(self, tokens: Mapping[int, int]) -> CacheStep:
        """Lengthen each sequence by its number of tokens: all of them, or none.

        Raises:
            rapt.OutOfMemoryError: Too few pages are free.
            rapt.ArgumentError: A sequence is unknown, or its last step lacks a layer.
        """
        if not isinstance(tokens, Mapping):
            raise _scalars.wrong_type("tokens", tokens, "a dict from each sequence to a count")
        entries = [self._written(sequence, None) for sequence in tokens]
        if len({id(entry) for entry in entries}) < len(entries):
            raise ArgumentError("tokens names a sequence twice; expected each once")
        counts = [_scalars.at_least(0, f"tokens[{key}]", count) for key, count in tokens.items()]

        kept = self._kept_pages(entries, counts)
        lacking = [
            self._pages_for(entry.length + count) - len(own)
            for entry, count, own in zip(entries, counts, kept, strict=True)
        ]
        if sum(lacking) > self.free_pages:
            raise OutOfMemoryError(
                f"the step needs {sum(lacking)} more pages, and {self.free_pages} are free; "
                "expected fewer tokens, or a sequence to be freed first"
            )
        fresh = iter(self._pool.next_pages(sum(lacking)))
        pages = [
            own + [next(fresh) for _ in range(n)] for own, n in zip(kept, lacking, strict=True)
        ]
        step = CacheStep(self._storage, entries, counts, pages)

        # Nothing below can fail.
        self._pool.take(sum(lacking))
        for sequence, entry, count, own in zip(tokens, entries, counts, pages, strict=True):
            last = len(entry.pages) - 1
            if entry.pages and own[last] != entry.pages[last]:
                self._storage.copy_page(entry.pages[last], own[last])
                self._pool.release(entry.pages[last:])
            entry.end_step(f"sequence {sequence} has been reserved again")
            entry.pages, entry.length, entry.lease = own, entry.length + count, step._lease
        return step

    def fork(self, sequence: int, length: int | None = None) -> int:
        """Start a sequence with the first `length` tokens of another, by default all.

        The two share those pages. A partly filled one is copied when either adds to it.
        """
        if length is not None:
            length = self._prefix(sequence, length)
        parent = self._written(sequence, length)
        length = parent.length if length is None else length
        pages = parent.pages[: self._pages_for(length)]
        self._pool.share(pages)
        return self._insert(Entry(pages, length, length))

    def truncate(self, sequence: int, length: int) -> None:
        """Keep a sequence's first `length` tokens. This also gives up a step that is unfinished."""
        entry, length = self._entry(sequence), self._prefix(sequence, length)
        entry.end_step(f"sequence {sequence} has been truncated")
        self._pool.release(entry.pages[self._pages_for(length) :])
        del entry.pages[self._pages_for(length) :]
        entry.length, entry.written = length, min(entry.written, length)

    def free(self, sequence: int) -> None:
        """End a sequence. Its pages are free once no fork holds them."""
        entry = self._entry(sequence)
        entry.end_step(f"sequence {sequence} has been freed")
        self._pool.release(entry.pages)
        del self._entries[_scalars.integer("sequence", sequence)]

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)

    def _insert(self, entry: Entry) -> int:
        self._entries[self._added] = entry
        self._added += 1
        return self._added - 1

    def _entry(self, sequence: object) -> Entry:
        number = _scalars.integer("sequence", sequence)
        if number not in self._entries:
            fate = "has been freed" if 0 <= number < self._added else "is not in this cache"
            raise ArgumentError(f"sequence {number} {fate}; expected a live one, from add or fork")
        return self._entries[number]

    def _prefix(self, sequence: int, length: object) -> int:
        number, most = _scalars.integer("length", length), self.length(sequence)
        if not 0 <= number <= most:
            raise ArgumentError(
                f"length is {number}; expected 0 to {most}, the length of sequence {sequence}"
            )
        return number

    def _written(self, sequence: int, length: int | None) -> Entry:
        """A sequence whose first `length` tokens, or all, are in every layer."""
        entry = self._entry(sequence)
        if entry.written < (entry.length if length is None else length):
            raise ArgumentError(
                f"sequence {sequence} has tokens from {entry.written} on that some layer has not "
                f"written; expected a finished step, or truncate({sequence}, {entry.written})"
            )
        return entry

    def _kept_pages(self, entries: list[Entry], counts: list[int]) -> list[list[int]]:
        """Each entry's pages, without a last one that it must copy before it adds to it.

        If all the holders of a page add to it, the last of them keeps it.
        """
        leavers: Counter[int] = Counter()
        kept = []
        for entry, count in zip(entries, counts, strict=True):
            last = entry.pages[-1] if count > 0 and entry.length % self._page_size > 0 else None
            if last is not None and self._pool.holders[last] - leavers[last] > 1:
                leavers[last] += 1
                kept.append(entry.pages[:-1])
            else:
                kept.append(entry.pages)
        return kept
