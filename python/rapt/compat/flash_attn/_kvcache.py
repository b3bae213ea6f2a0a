"""`flash_attn_with_kvcache`: a checked append, and then attention over the cache.

On the CPU its checks read lengths, which a graph cannot.
So all of it is one operator to the compiler.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rapt import _cached_call, _scalars
from rapt._arrays import view
from rapt._arrays.torch import TORCH
from rapt._backends import scoped_backend
from rapt._cached_call import CachedCall
from rapt._errors import ArgumentError, ArgumentTypeError
from rapt._forward import forward
from rapt._torch import constant
from rapt.compat._tensors import check_axes, check_tensor
from rapt.compat.flash_attn import _kvcache_gpu
from rapt.compat.flash_attn._translate import serve
from rapt.compat.flash_attn.layers._rotation import rotate

Integers = NDArray[np.int64]


class Arguments(NamedTuple):
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    k: Any
    v: Any
    rotary_cos: Any
    rotary_sin: Any
    cache_seqlens: Any
    cache_batch_idx: Any
    cache_leftpad: Any
    block_table: Any
    alibi_slopes: Any
    softmax_scale: float | None
    softcap: float | None
    window: list[int] | None
    causal: bool
    rotary_interleaved: bool


_OPTIONAL_TENSORS = Arguments._fields[3:12]


def _check_shapes(call: Arguments) -> None:
    check_axes("q", call.q, "batch", "tokens", "heads", "channels")
    check_axes("k_cache", call.k_cache, "rows", "slots", "heads", "channels")
    check_axes("v_cache", call.v_cache, "rows", "slots", "heads", "channels")
    for name in _OPTIONAL_TENSORS:
        if getattr(call, name) is not None:
            check_tensor(name, getattr(call, name))
    for name, needed in (
        ("k", "v"), ("v", "k"), ("k", "cache_seqlens"),
        ("rotary_cos", "rotary_sin"), ("rotary_sin", "rotary_cos"), ("rotary_cos", "k"),
    ):  # fmt: skip
        if getattr(call, name) is not None and getattr(call, needed) is None:
            raise ArgumentError(f"{name} is given without {needed}; expected both")

    batch = call.q.shape[0]
    if call.k is not None:
        check_axes("k", call.k, batch, "new tokens", "heads", "channels")
        check_axes("v", call.v, batch, call.k.shape[1], "heads", "channels")
    if call.rotary_cos is not None:
        check_axes("rotary_cos", call.rotary_cos, "positions", "pairs")
        check_axes("rotary_sin", call.rotary_sin, *call.rotary_cos.shape)
    if call.block_table is not None:
        rows = batch if call.cache_batch_idx is None else "rows"
        check_axes("block_table", call.block_table, rows, "pages")


def _integers(name: str, tensor: Tensor) -> Integers:
    lent = view(name, tensor)
    if tensor.is_cuda:
        raise ArgumentError(f"{name} is on {tensor.device}, but q is on cpu; expected one device")
    if "int" not in lent.dtype:
        raise ArgumentTypeError(f"{name} is {lent.dtype}; expected an integer type")
    return lent.to_numpy().astype(np.int64)


def _per_sequence(name: str, tensor: Tensor, batch: int, most: Any, meaning: str) -> Integers:
    """(B,) integers, each from 0 to its `most`."""
    check_axes(name, tensor, batch)
    numbers = _integers(name, tensor)
    wrong = np.flatnonzero((numbers < 0) | (numbers > most))
    if len(wrong) > 0:
        b = wrong[0]
        limit = np.broadcast_to(most, batch)[b]
        raise ArgumentError(f"{name}[{b}] is {numbers[b]}; expected 0 to {limit}, {meaning}")
    return numbers


def _page_table(call: Arguments) -> Integers:
    """A dense cache is a paged one whose sequences have one page each."""
    batch = len(call.q)
    if call.block_table is None:
        table = np.arange(len(call.k_cache))[:, None]
    else:
        table = _integers("block_table", call.block_table)
    if call.cache_batch_idx is not None:
        rows = _per_sequence(
            "cache_batch_idx", call.cache_batch_idx, batch, len(table) - 1, "the last row"
        )
        return table[rows]
    if len(table) < batch:
        raise ArgumentError(f"k_cache has {len(table)} rows; expected at least q's {batch}")
    return table[:batch]


class _Places:
    """Where a call on the CPU reads and appends. Each fault is raised as it is found."""

    def __init__(self, call: Arguments) -> None:
        self._call = call
        self.table = _page_table(call)
        batch, capacity = len(call.q), self.table.shape[1] * call.k_cache.shape[1]
        self._new = new = 0 if call.k is None else call.k.shape[1]
        if call.cache_seqlens is None:
            self._filled = np.full(batch, capacity)
        else:
            room = f"since the capacity is {capacity} and {new} tokens are appended"
            self._filled = _per_sequence(
                "cache_seqlens", call.cache_seqlens, batch, capacity - new, room
            )

    def key_mask(self) -> NDArray[np.bool_]:
        lengths, leftpad = self.lengths(), self._call.cache_leftpad
        padding = _per_sequence("cache_leftpad", leftpad, len(lengths), lengths, "the length")
        return np.arange(lengths.max(initial=0)) >= padding[:, None]

    def rotary_rows(self, tokens: int, is_ordered: bool) -> Tensor:
        positions = self._filled[:, None] + np.arange(tokens) * is_ordered
        if positions.size > 0 and positions.max() >= len(self._call.rotary_cos):
            raise ArgumentError(
                f"rotary_cos has {len(self._call.rotary_cos)} rows; "
                f"expected one for each position up to {positions.max()}"
            )
        return torch.from_numpy(positions)

    def lengths(self) -> Integers:
        lengths: Integers = self._filled + self._new
        return lengths

    def slots(self) -> Integers:
        page_size = self._call.k_cache.shape[1]
        page, offset = np.divmod(self._filled[:, None] + np.arange(self._new), max(page_size, 1))
        slots: Integers = np.take_along_axis(self.table, page, 1) * page_size + offset
        return slots


def _rotated(call: Arguments, x: Tensor, rows: Tensor) -> Tensor:
    return rotate(x, call.rotary_cos[rows], call.rotary_sin[rows], call.rotary_interleaved)


def _run(*arguments: Any) -> Any:
    call = Arguments(*arguments)
    q, k = call.q, call.k
    places = _kvcache_gpu.Places(call) if q.is_cuda else _Places(call)

    # Positions matter only by their differences, so padding is keys that do not exist.
    key_mask = None if call.cache_leftpad is None else places.key_mask()

    if call.rotary_cos is not None:
        is_ordered = call.causal or call.window is not None
        q = _rotated(call, q, places.rotary_rows(q.shape[1], is_ordered))
        k = _rotated(call, k, places.rotary_rows(k.shape[1], True))

    attention = CachedCall(
        q=q, k=call.k_cache, v=call.v_cache, kv_lengths=places.lengths(), page_table=places.table,
        causal=call.causal, window=call.window, key_mask=key_mask, scale=call.softmax_scale,
        softcap=call.softcap, alibi=call.alibi_slopes,
    )  # fmt: skip
    attention.normalise()
    # What attention would refuse, a page out of range included, is refused before the append.
    problem = _cached_call.describe(attention, TORCH)
    if k is not None:
        problem.explain(None, scoped_backend.get())
        slots = places.slots()
        _cached_call.write(call.k_cache, call.v_cache, k, call.v, slots, None, None, "bshd")
    return forward(attention, True, None, lambda *_: problem)


def _shapes(q: Tensor, k_cache: Tensor, v_cache: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    constant.check_meta(q=q, k_cache=k_cache, v_cache=v_cache)
    batch, tokens, heads, _channels = q.shape
    return (
        q.new_empty((batch, tokens, heads, v_cache.shape[-1])),
        q.new_empty((batch, heads, tokens), dtype=torch.promote_types(q.dtype, torch.float32)),
    )


def _define(name: str, k_cache: str, v_cache: str) -> Any:
    optional = ["Tensor?"] * len(_OPTIONAL_TENSORS)
    kinds = ["Tensor", k_cache, v_cache, *optional, "float?", "float?", "SymInt[]?", "bool", "bool"]
    parameters = dict(zip(Arguments._fields, kinds, strict=True))
    return constant.define(name, parameters, "(Tensor, Tensor)", _run, _shapes)


_READ = _define("flash_kvcache", "Tensor", "Tensor")
_APPEND = _define("flash_kvcache_append", "Tensor(a!)", "Tensor(b!)")


def as_lengths(cache_seqlens: Any, q: Tensor) -> Tensor | None:
    check_tensor("q", q)
    if cache_seqlens is None or isinstance(cache_seqlens, Tensor):
        return cache_seqlens
    length = _scalars.integer("cache_seqlens", cache_seqlens)
    return torch.full(q.shape[:1], length, dtype=torch.int64, device=q.device)


def attend(call: Arguments) -> Any:
    """The output and Rapt's lse."""
    _check_shapes(call)
    if torch.is_grad_enabled():
        constant.check_untracked([(name, getattr(call, name)) for name in Arguments._fields])
    operator = _READ if call.k is None else _APPEND
    run = operator if constant.needs_operator(call.q) else _run
    return serve(call.q, lambda: run(*call))
