"""PagedCache and its steps: memory of the caller's library, under the bookkeeping of C++."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from rapt import _native, _scalars
from rapt._arrays import is_array
from rapt._arrays.kind import wrong_device
from rapt._arrays.lists import check_constant
from rapt._errors import ArgumentError, ArgumentTypeError, wrong_type
from rapt._paged import pickles
from rapt._paged.storage import FOUND, Geometry, GpuStorage, Storage, is_torch_type
from rapt._typing import AnyArray, ArrayT, CacheScale, Layout, Options

if TYPE_CHECKING:
    from typing_extensions import Unpack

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
    if target.type == "meta":
        raise wrong_device("the cache", target)
    return None if target.type == "cpu" else sys.modules["torch"].empty(0, device=target).device


def _pages_in(sequences: pickles.Sequences) -> list[int]:
    return sorted({page for pages, _length, _written in sequences.values() for page in pages})


def _layer_scales(name: str, scale: Any, geometry: Geometry) -> list[Any]:
    """A copy for each layer, since the meaning of what is stored must not change."""
    if scale is None and geometry.dtype.itemsize == 1:
        return [FOUND] * geometry.layers
    if scale is None or scale is pickles.UNSCALED:
        return [None] * geometry.layers
    check_constant(name, scale)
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
            value times this. Without one, an 8-bit cache finds a scale for each token and KV head
            as it writes.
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
            raise wrong_type("tokens", tokens, "a dict from each sequence to a count")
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
        """The state copies the pages in use, so even `copy.copy` gives a cache its own memory."""
        storage = self._storage
        settings = dict(vars(storage.geometry))
        settings["device"] = settings.pop("gpu")
        for name, first in storage.scales[0].items():
            is_given = isinstance(first, np.ndarray)
            settings[name] = np.stack([x[name] for x in storage.scales]) if is_given else None
        own = ("_storage", "_manager", "_saved_steps")
        return self._manager.save(
            lambda sequences, next_sequence, steps: {
                "version": pickles.VERSION,
                "settings": settings,
                "token_scales": [name for name, x in storage.scales[0].items() if x is FOUND],
                "sequences": sequences,
                "next_sequence": next_sequence,
                "steps": steps,
                "contents": storage.save(_pages_in(sequences)),
                "attributes": {name: x for name, x in vars(self).items() if name not in own},
            }
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        if pickles.has_version(state):
            PagedCache.__init__(self, **pickles.settings_in(state))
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


class CacheStep:
    """Room for some new tokens, which each layer then writes and attends from.

    `PagedCache.reserve` makes one. Its tokens lie sequence after sequence, in the order in which
    they were reserved. It serves until one of its sequences is reserved again, truncated or freed.
    """

    __module__ = "rapt"

    def __init__(self, cache: PagedCache, step: _native.Step) -> None:
        self._cache = cache
        self._step: _native.Step | None = step
        self._positions, self._offsets = step.positions, step.offsets
        tables = step.pages, step.lengths, step.offsets, step.slots
        self._table, self._lengths, self._call_offsets, self._slots = map(
            cache._storage.in_kind, tables
        )
        self._slots_by_form: dict[tuple[tuple[int, ...], bool], Any] = {}
        if cache._storage.is_torch:
            import rapt._paged.compiled as compiled

            self._ticket = compiled.ticket_for(self)

    @property
    def positions(self) -> Any:
        """(tokens,) int64: each new token's position in its sequence."""
        return self._cache._storage.in_kind(self._positions.copy())

    @property
    def offsets(self) -> Any:
        """(sequences + 1,) int64: sequence b owns the tokens from offsets[b] to offsets[b + 1]."""
        return self._cache._storage.in_kind(self._offsets.copy())

    def write(self, layer: int, k: ArrayT, v: ArrayT, *, layout: Layout = "bshd") -> None:
        """Store a layer's keys and values for the new tokens, once.

        Args:
            layer: From 0.
            k: (tokens, Hk, D), in any float type. If every sequence has L new tokens, it may also
                be (sequences, L, Hk, D).
            v: The same, with Dv channels. With `value_in_key`, it is k[..., :Dv].
            layout: "bhsd" puts heads before tokens.
        """
        layer = _scalars.integer("layer", layer)
        if self._is_in_graph():
            import rapt._paged.compiled as compiled

            compiled.write(self, layer, k, v, layout)
            return
        step = self._native_step()

        def store() -> None:
            self._cache._storage.write(layer, k, v, self._slots_for("k", k, layout), layout)

        self._cache._manager.write(step, layer, store)

    @overload
    def attend(
        self,
        layer: int,
        q: ArrayT,
        *,
        new_token_mask: AnyArray | None = None,
        return_lse: Literal[False] = False,
        **options: Unpack[Options],
    ) -> ArrayT: ...
    @overload
    def attend(
        self,
        layer: int,
        q: ArrayT,
        *,
        new_token_mask: AnyArray | None = None,
        return_lse: Literal[True],
        **options: Unpack[Options],
    ) -> tuple[ArrayT, ArrayT]: ...
    def attend(self, layer: int, q: ArrayT, **options: Any) -> Any:
        """Attention from the new tokens over all the tokens of their sequences, in one layer.

        Args:
            layer: One that has been written in this step.
            q: (tokens, H, D), or (sequences, L, H, D), as k may be in `write`.
            **options: Those of `rapt.attention`, and `new_token_mask`. A decoder needs
                `causal=True`. Their b numbers the step's sequences from 0.

        Returns:
            What `rapt.attention_cached` does.
        """
        layer = _scalars.integer("layer", layer)
        if self._is_in_graph():
            import rapt._paged.compiled as compiled

            return compiled.attend(self, layer, q, options)
        step = self._native_step()

        def load() -> Any:
            self._slots_for("q", q, options.get("layout", "bshd"))
            return self._attend(layer, q, self._lengths, options)

        # The manager checks the step and the layer, and holds the pages while `load` runs.
        return self._cache._manager.read(step, layer, load)

    def __copy__(self) -> CacheStep:
        # Two steps over the same slots would each write a layer once.
        return self

    def __getstate__(self) -> dict[str, Any]:
        step = self._step
        return {
            "version": pickles.VERSION,
            "cache": self._cache,
            "positions": self._positions,
            "offsets": self._offsets,
            "number": None if step is None else step.number,
            "sequences": None if step is None else step.sequences.tolist(),
            "progress": None if step is None else self._cache._manager.progress(step),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._step = None
        if pickles.has_version(state):
            pickles.once_loaded(state["cache"], lambda: self._rejoin(state))
        else:
            pickles.migrate_step(state, object.__new__(PagedCache), self._resume)

    def _rejoin(self, state: dict[str, Any]) -> None:
        """The cache's record decides, since a thread may have used the step between the saves."""
        if state["sequences"]:
            state = {**state, "progress": state["cache"]._saved_steps.get(state["number"])}
        self._resume(state)

    def _resume(self, state: dict[str, Any]) -> None:
        cache = self._cache = state["cache"]
        self._positions, self._offsets = state["positions"], state["offsets"]
        if state["progress"] is not None:
            growths = list(zip(state["sequences"], np.diff(self._offsets).tolist(), strict=True))
            CacheStep.__init__(self, cache, cache._manager.resume(growths, state["progress"]))

    def _is_in_graph(self) -> bool:
        return _scalars.is_compiling() and self._cache._storage.is_torch and self._step is not None

    def _check_read(self, layer: int, q: Any, layout: object) -> None:
        step = self._native_step()
        self._cache._manager.read(step, layer, lambda: self._slots_for("q", q, layout))

    def _slots_for(self, name: str, array: Any, layout: object) -> Any:
        """In the array's shape without its heads and channels, which must be that of the step."""
        if not is_array(array):
            raise wrong_type(name, array, "an array")
        form = tuple(array.shape), _scalars.layout("layout", layout) == "bhsd"
        # Every layer brings the same shapes.
        if form not in self._slots_by_form:
            axes = self._native_step().token_axes(name, *form)
            self._slots_by_form[form] = self._slots if len(axes) == 1 else self._slots.reshape(axes)
        return self._slots_by_form[form]

    def _attend(self, layer: int, q: Any, lengths: Any, options: dict[str, Any]) -> Any:
        offsets = self._call_offsets if len(q.shape) == 3 else None
        return self._cache._storage.attend(layer, q, lengths, self._table, offsets, options)

    def _native_step(self) -> _native.Step:
        if self._step is None:
            raise ArgumentError(
                "this step is stale, since it was so when it was saved, or was saved without its "
                "cache; expected a new one from reserve"
            )
        return self._step
