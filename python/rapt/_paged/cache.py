"""PagedCache: memory of the caller's library, under the bookkeeping of C++."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rapt import _native, _scalars
from rapt._arrays import is_array
from rapt._arrays.kind import wrong_device
from rapt._errors import ArgumentError, ArgumentTypeError
from rapt._paged import pickles
from rapt._paged.step import CacheStep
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
    from rapt.masks._tensors import device_of

    target = device_of(device)
    if target.type not in ("cpu", "cuda"):
        raise wrong_device("the cache", target)
    return None if target.type == "cpu" else sys.modules["torch"].empty(0, device=target).device


def _pages_in(sequences: pickles.Sequences) -> list[int]:
    return sorted({page for pages, _length, _written in sequences.values() for page in pages})


def _layer_scales(name: str, scale: Any, geometry: Geometry) -> list[Any]:
    """A copy for each layer, since the meaning of what is stored must not change."""
    if scale is None:
        return [None] * geometry.layers
    _scalars.check_constant(name, scale)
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

    Any threads may use it and its steps at once. Each call takes effect whole or not at all, even
    if Ctrl-C stops it.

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
        self._keep_books({}, 0)

    @property
    def free_pages(self) -> int:
        """How many pages no sequence holds."""
        return self._manager.free_pages

    def length(self, sequence: int) -> int:
        """How many tokens a sequence has, those reserved included."""
        return self._manager.length(_scalars.integer("sequence", sequence))

    def add(self) -> int:
        """Start an empty sequence, and return its number. A number is never used again."""
        return self._manager.add()

    def reserve(self, tokens: Mapping[int, int]) -> CacheStep:
        """Lengthen each sequence by its number of tokens: all of them, or none.

        Raises:
            rapt.OutOfMemoryError: Too few pages are free.
            rapt.ArgumentError: A sequence is unknown, or its last step lacks a layer.
        """
        if not isinstance(tokens, Mapping):
            raise _scalars.wrong_type("tokens", tokens, "a dict from each sequence to a count")
        growths = [
            (_scalars.integer("sequence", key), _scalars.integer(f"tokens[{key}]", count))
            for key, count in tokens.items()
        ]

        def prepare(step: _native.Step, copies: list[tuple[int, int, int]]) -> CacheStep:
            for source, target, slots in copies:
                self._storage.copy_page(source, target, slots)
            return CacheStep(self, step)

        return self._manager.reserve(growths, prepare)

    def fork(self, sequence: int, length: int | None = None) -> int:
        """Start a sequence with the first `length` tokens of another, by default all.

        The two share those pages. A partly filled one is copied when either adds to it.
        """
        length = None if length is None else _scalars.integer("length", length)
        return self._manager.fork(_scalars.integer("sequence", sequence), length)

    def truncate(self, sequence: int, length: int) -> None:
        """Keep a sequence's first `length` tokens. This also gives up a step that is unfinished."""
        length = _scalars.integer("length", length)
        self._manager.truncate(_scalars.integer("sequence", sequence), length)

    def free(self, sequence: int) -> None:
        """End a sequence. Its pages are free once no fork holds them, and no call uses them."""
        self._manager.free(_scalars.integer("sequence", sequence))

    def __getstate__(self) -> dict[str, Any]:
        """It has a copy of the pages in use, so even `copy.copy` gives a cache its own memory."""
        storage = self._storage
        settings = dict(vars(storage.geometry))
        settings["device"] = settings.pop("gpu")
        for name, first in storage.scales[0].items():
            settings[name] = None if first is None else np.stack([x[name] for x in storage.scales])
        own = ("_storage", "_manager", "_saved_steps")
        return self._manager.save(
            lambda sequences, next_sequence, steps: {
                "version": pickles.VERSION,
                "settings": settings,
                "sequences": sequences,
                "next_sequence": next_sequence,
                "steps": steps,
                "contents": storage.save(_pages_in(sequences)),
                "attributes": {name: x for name, x in vars(self).items() if name not in own},
            }
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        if pickles.has_version(state):
            PagedCache.__init__(self, **state["settings"])
            self._keep_books(state["sequences"], state["next_sequence"])
            self._storage.load(_pages_in(state["sequences"]), state["contents"])
            self._saved_steps: dict[int, list[bool]] = state["steps"]
            vars(self).update(state["attributes"])
        else:
            self._keep_books(*pickles.migrate_cache(self, state))
        pickles.finish_loading(self)

    def _keep_books(self, sequences: pickles.Sequences, next_sequence: int) -> None:
        g = self._storage.geometry
        self._manager = _native.PageManager(
            g.layers, g.pages, g.page_size, sequences, next_sequence
        )
