"""`flash_attn_with_kvcache`: a checked append, and then attention over the cache.

On the CPU its checks read lengths, which a graph cannot. So all of it is one operator to the
compiler.
"""

from typing import Any

import torch
from torch import Tensor

from rapt import _cached_call, _scalars
from rapt._api.backends import scoped_backend
from rapt._arrays.torch.kind import TORCH
from rapt._cached_call import CachedCall
from rapt._forward import forward
from rapt._torch import constant
from rapt.compat._tensors import check_tensor
from rapt.compat.flash_attn import _kvcache_cpu, _kvcache_gpu
from rapt.compat.flash_attn._kvcache_arguments import OPTIONAL_TENSORS, Arguments, check_shapes
from rapt.compat.flash_attn._no_gradient import without_gradient
from rapt.compat.flash_attn._translate import serve
from rapt.compat.flash_attn.layers._rotation import rotate


def _rotated(call: Arguments, x: Tensor, rows: Tensor) -> Tensor:
    return rotate(x, call.rotary_cos[rows], call.rotary_sin[rows], call.rotary_interleaved)


def _run(*arguments: Any) -> Any:
    call = Arguments(*arguments)
    q, k, v = call.q, call.k, call.v
    places = _kvcache_gpu.Places(call) if q.is_cuda else _kvcache_cpu.Places(call)

    # Positions matter only by their differences, so padding is keys that do not exist.
    key_mask = None if call.cache_leftpad is None else places.key_mask()

    if call.rotary_cos is not None:
        if k.dtype is call.k_cache.dtype is torch.float8_e4m3fn:
            # A rotation may leave float8's range, which the write must get to see.
            k, v = k.float(), v.float() if v.dtype is k.dtype else v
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
        _cached_call.write(call.k_cache, call.v_cache, k, v, slots, None, None, "bshd")
    return forward(attention, True, None, lambda *_: problem)


def _shapes(q: Tensor, k_cache: Tensor, v_cache: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    constant.check_meta(q=q, k_cache=k_cache, v_cache=v_cache)
    batch, tokens, heads, _channels = q.shape
    return (
        q.new_empty((batch, tokens, heads, v_cache.shape[-1])),
        q.new_empty((batch, heads, tokens), dtype=torch.promote_types(q.dtype, torch.float32)),
    )


def _define(name: str, k_cache: str, v_cache: str) -> Any:
    optional = ["Tensor?"] * len(OPTIONAL_TENSORS)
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
    check_shapes(call)
    operator = _READ if call.k is None else _APPEND
    run = operator if constant.needs_operator(call.q) else _run
    return without_gradient(tuple(call), lambda: serve(call.q, lambda: run(*call)))
