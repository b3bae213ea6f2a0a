"""The arguments of the calls that read and write a KV cache, and their way to C++."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from rapt import _native, _scalars
from rapt._api import threads as _threads
from rapt._arrays import Kind, Mover, Viewer, check_kind, from_list, is_array, kind_of, viewer_for
from rapt._call import Call

# What a CachedCall has beyond a Call.
CACHE_FIELDS = ("kv_lengths", "page_table", "cu_seqlens_q", "k_scale", "v_scale", "new_token_mask")


def normal_scale(name: str, scale: Any) -> Any:
    """None, a float or an array."""
    if scale is None:
        return None
    scale = from_list(name, scale, float)
    return scale if is_array(scale) else _scalars.real(name, scale)


def _lend_scale(name: str, scale: Any, lend: Viewer) -> float | _native.Array | None:
    return scale if scale is None or isinstance(scale, float) else lend(name, scale)


def _lend_stored(name: str, array: Any, kind: Kind, lend: Viewer) -> _native.Array:
    """For the arrays that may hold float8."""
    bits = kind.float8_bits(name, array)
    return lend(name, array) if bits is None else _native.as_float8(lend(name, bits))


@dataclass(slots=True, kw_only=True)
class CachedCall(Call):
    """A call whose k and v are caches."""

    kv_lengths: Any
    page_table: Any = None
    cu_seqlens_q: Any = None
    k_scale: Any = None
    v_scale: Any = None
    new_token_mask: Any = None

    def normalise(self) -> None:
        Call.normalise(self)
        self.kv_lengths = from_list("kv_lengths", self.kv_lengths, int)
        self.page_table = from_list("page_table", self.page_table, int)
        self.cu_seqlens_q = from_list("cu_seqlens_q", self.cu_seqlens_q, int)
        self.k_scale = normal_scale("k_scale", self.k_scale)
        self.v_scale = normal_scale("v_scale", self.v_scale)

    def move_arrays(self, move: Mover) -> None:
        Call.move_arrays(self, move)
        for name in CACHE_FIELDS:
            if is_array(getattr(self, name)):
                setattr(self, name, move(name, getattr(self, name), False))

    def cache_arrays(self) -> dict[str, Any]:
        """The fields that a Call lacks. Some may be None, and a scale may be a float."""
        return {name: getattr(self, name) for name in CACHE_FIELDS}

    def named_arrays(self) -> dict[str, Any]:
        """Every array, under the name that the caller knows."""
        names = {"k": "k_cache", "v": "v_cache"}
        arrays = {names.get(name, name): array for name, array in self.arrays().items()}
        return {**arrays, **self.cache_arrays()}


def describe(call: Any, kind: Kind) -> _native.Problem:
    """`rapt._forward.describe` for a CachedCall."""
    check_kind("k_cache", call.k, kind)
    check_kind("v_cache", call.v, kind)
    lend = viewer_for(kind)
    options = call.native_options(lend)
    options.set_cache(
        lend("kv_lengths", call.kv_lengths),
        None if call.page_table is None else lend("page_table", call.page_table),
        None if call.cu_seqlens_q is None else lend("cu_seqlens_q", call.cu_seqlens_q),
        _lend_scale("k_scale", call.k_scale, lend),
        _lend_scale("v_scale", call.v_scale, lend),
        None if call.new_token_mask is None else lend("new_token_mask", call.new_token_mask),
    )
    k_cache = _lend_stored("k_cache", call.k, kind, kind.view)
    v_cache = _lend_stored("v_cache", call.v, kind, kind.view)
    q = kind.view("q", call.q)
    if (queue := kind.queue(call.q)) is not None:
        options.set_queue(queue)
    return _native.Problem(q, k_cache, v_cache, options, True)


def write(
    k_cache: Any, v_cache: Any, k: Any, v: Any, slots: Any, k_scale: Any, v_scale: Any, layout: str
) -> None:
    """`rapt.write_cache`, on normalised arguments that hold their data."""
    kind = kind_of("k_cache", k_cache)
    for name, array in (("v_cache", v_cache), ("k", k), ("v", v)):
        check_kind(name, array, kind, "k_cache")
    lend = viewer_for(kind)
    _native.write_cache(
        _lend_stored("k_cache", k_cache, kind, kind.writable_view),
        _lend_stored("v_cache", v_cache, kind, kind.writable_view),
        _lend_stored("k", k, kind, kind.view),
        _lend_stored("v", v, kind, kind.view),
        lend("slots", slots),
        layout == "bhsd",
        _lend_scale("k_scale", k_scale, lend),
        _lend_scale("v_scale", v_scale, lend),
        _threads.current(),
        kind.queue(k_cache),
    )
    kind.mark_written(k_cache)
    kind.mark_written(v_cache)
