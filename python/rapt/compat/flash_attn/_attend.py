"""The two passes, and the merging of results, with all that any generation of flash-attn takes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rapt import _scalars, masks
from rapt._api.merge import merge
from rapt._calls import ATTEND, ATTEND_CACHED, DIFFERENTIATE, Call
from rapt.compat._count import served
from rapt.compat._tensors import check_axes, check_tensor
from rapt.compat.flash_attn._dead_end import without_gradient
from rapt.compat.flash_attn._latent import join_keys, join_queries
from rapt.compat.flash_attn._storage import Storage, as_cached, as_packed, count_sequences
from rapt.compat.flash_attn._translate import check_given, perform, write_into
from rapt.compat.flash_attn.layers._rotation import locate

# Of q, k and v, each (B, Hk).
Descales = tuple[Tensor | None, Tensor | None, Tensor | None]

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
# From here, no query of a causal window reaches the first key.
_BEFORE_ALL_KEYS = {"window": (None, 0), "q_start": -(2**30)}


def attend(
    call: Call,
    storage: Storage,
    qv: Tensor | None = None,
    descales: Descales = (None, None, None),
    attention_chunk: int = 0,
    drop_in: str = "flash_attn",
    append: Callable[[Tensor], None] | None = None,
) -> tuple[Tensor, Any]:
    """The output, and the lse if the call has `return_lse`. The call becomes the one that ran.

    `append` writes to the cache once the call has been checked, unless it is given a true flag,
    which means that a GPU has found a fault.
    """
    q, is_cached = call["q"], storage.is_cache or storage.page_table is not None
    if qv is not None:
        for name in "qv":
            check_tensor(name, call[name])
        check_axes("qv", qv, *q.shape[:-1], *call["v"].shape[-1:])
    factors = None
    # As in flash-attn, descales mean nothing to wider types.
    if is_float8(call["k"]):
        qv, factors = _dequantise(call, qv, storage.cu_seqlens_q, descales, is_cached)
    if qv is not None:
        join_queries(call, qv)

    axes, padding = as_cached(call, storage) if is_cached else (as_packed(call, storage), None)
    if attention_chunk != 0:
        _add_chunks(call, _scalars.integer("attention_chunk", attention_chunk), padding)
    if append is not None:
        append(_rehearse(call, axes, qv is not None))
    if qv is not None:
        join_keys(call)
    if is_cached:
        inputs = [call.get(key) for key in ("q", "k_cache", "v_cache", "sinks")]
        results = without_gradient(inputs, perform, (ATTEND_CACHED, call, axes))
    else:
        results = perform(ATTEND, call, axes)
    served(drop_in)

    out, lse = (results, None) if isinstance(results, Tensor) else results
    if out.ndim != q.ndim:
        out = out.unflatten(0, q.shape[:2])
        lse = None if lse is None else lse.unflatten(1, q.shape[:2]).transpose(0, 1).contiguous()
    return out if factors is None else (out * factors).to(out.dtype), lse


def differentiate(
    call: Call,
    storage: Storage,
    dout: Tensor,
    out: Tensor,
    lse: Tensor,
    given: tuple[Tensor | None, Tensor | None, Tensor | None],
    dlse: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """dq, dk and dv, in the tensors that are `given` for them, and each row's dout . out."""
    q, k, v = call["q"], call["k"], call["v"]
    count_sequences(q, storage.cu_seqlens_q)
    for name, tensor in (("out", out), ("dout", dout)):
        check_axes(name, tensor, *q.shape[:-1], "channels")
    rows = (*q.shape[:-3], q.shape[-2], q.shape[-3])
    for name, tensor in (("softmax_lse", lse), ("dlse", lse if dlse is None else dlse)):
        check_axes(name, tensor, *rows)
    for name, gradient in zip("qkv", given, strict=True):
        check_tensor(name, call[name])
        check_given(f"d{name}", gradient, call[name].shape)

    with torch.no_grad():
        axes = as_packed(call, storage)
        is_flattened = len(axes) != q.ndim
        for key, tensor in (("_grad_out", dout), ("_result", out)):
            call[key] = tensor.flatten(0, 1) if is_flattened else tensor
        for key, sums in (("_lse", lse), ("_grad_lse", dlse)):
            if sums is not None:
                call[key] = sums.transpose(0, 1).flatten(1) if is_flattened else sums
        dq, dk, dv = perform(DIFFERENTIATE, call, axes)
        products = (dout.to(lse.dtype) * out).sum(-1).mT  # A gradient may overwrite dout.
        return (
            write_into("dq", given[0], dq.reshape(q.shape)),
            write_into("dk", given[1], dk.reshape(k.shape)),
            write_into("dv", given[2], dv.reshape(v.shape)),
            products,
        )


def combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None, out_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    """Here flash-attn puts an lse's heads after its tokens."""
    check_tensor("out_partial", out_partial)
    check_axes("lse_partial", lse_partial, *out_partial.shape[:-1])
    merged, lse = merge(out_partial, lse_partial.mT)
    return write_into("out", out, merged.to(out_dtype or merged.dtype)), lse.mT


def is_float8(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.dtype in _FLOAT8


def _rehearse(call: Call, axes: tuple[str, ...], has_qv: bool) -> Tensor:
    """Runs a cached call with every key hidden, which checks it and reads nothing of the cache.

    Returns whether a GPU has found a fault. What depends on that also keeps its place in a graph.
    """
    trial = {**call, **_BEFORE_ALL_KEYS, "return_lse": False}
    if has_qv:
        k = call["k_cache"]
        trial["k_cache"] = k.new_empty(call["q"].shape[-1]).expand(*k.shape[:-1], -1)
    out: Tensor = perform(ATTEND_CACHED, trial, axes)
    return out[..., :1].isnan().any()


def _dequantise(
    call: Call, qv: Tensor | None, offsets: Tensor | None, descales: Descales, is_cached: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Widens what Rapt cannot read, and scales the queries for both sides of their products.

    Returns qv, and the output's factors.
    """
    q, k = call["q"], call["k"]
    sequences = count_sequences(q, offsets)
    dtype = torch.bfloat16 if is_float8(q) else q.dtype
    for name in "kv":
        if is_float8(call[name]) and not (is_cached and call[name].dtype == torch.float8_e4m3fn):
            call[name] = call[name].to(dtype)

    def of_rows(name: str, descale: Tensor | None) -> Tensor | None:
        if descale is None:
            return None
        check_axes(name, descale, sequences, k.shape[-2])
        kv_head = torch.arange(q.shape[-2], device=q.device) * k.shape[-2] // q.shape[-2]
        return descale[locate(q, offsets)[0][..., None], kv_head][..., None]

    def scaled(x: Tensor, *all_factors: Tensor | None) -> Tensor:
        x = x.to(dtype)
        for factors in all_factors:
            x = x if factors is None else x * factors
        return x.to(dtype)

    of_q, of_k, of_v = (of_rows(f"{x}_descale", descales[n]) for n, x in enumerate("qkv"))
    call["q"] = scaled(q, of_q, of_k)
    return None if qv is None else scaled(qv, of_q, of_v), of_v


def _add_chunks(call: Call, size: int, padding: Tensor | None) -> None:
    """Chunks count from the first key that is not padding."""
    if size > 0 and padding is None:
        call["mask"] = masks.chunks(size)
    elif size > 0 and padding is not None:
        call["mask"] = lambda b, h, p, j: (p - padding[b]) // size == (j - padding[b]) // size
