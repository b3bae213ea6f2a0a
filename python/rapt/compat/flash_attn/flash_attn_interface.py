"""flash-attn's attention functions, with its signatures.

Each option is spelled out, since callers such as Transformers look for features in the signature.
`deterministic`, `num_splits` and the `max_seqlen` arguments are hints that Rapt has no use for: its
results are always deterministic, it splits keys by a fixed size, and it reads lengths from offsets.
"""

from torch import Tensor

from rapt._calls import ATTEND, Call
from rapt.compat._count import served
from rapt.compat._tensors import check_axes
from rapt.compat.flash_attn import _extension, _kvcache, _passes, _signed_weights
from rapt.compat.flash_attn._attend import attend
from rapt.compat.flash_attn._storage import Storage
from rapt.compat.flash_attn._translate import (
    DENSE,
    PACKED,
    add_options,
    mark_empty_rows,
    perform,
    unstack,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_unpadded_func",
    "flash_attn_unpadded_kvpacked_func",
    "flash_attn_unpadded_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

Result = Tensor | tuple[Tensor, Tensor, Tensor]

# Libraries import these from here too.
flash_attn_gpu = _extension
_flash_attn_forward = _wrapped_flash_attn_forward = _passes._flash_attn_forward
_flash_attn_backward = _wrapped_flash_attn_backward = _passes._flash_attn_backward
_flash_attn_varlen_forward = _wrapped_flash_attn_varlen_forward = _passes._flash_attn_varlen_forward
_flash_attn_varlen_backward = _passes._flash_attn_varlen_backward
_wrapped_flash_attn_varlen_backward = _passes._flash_attn_varlen_backward
_get_block_size_n = _signed_weights._get_block_size_n


def _serve(call: Call, axes: tuple[str, ...], return_probs: bool) -> Result:
    if return_probs:
        return _extension.forward(call, Storage(*call.pop("_offsets", ())), True)[:3]
    out: Tensor = perform(ATTEND, call, axes)
    served("flash_attn")
    return out


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Attention over a batch of equal lengths. The last query is aligned with the last key.

    Args:
        q: (B, Lq, H, D).
        k: (B, Lk, Hk, D), where Hk divides H.
        v: (B, Lk, Hk, Dv).
        dropout_p: The probability of dropping a weight. It applies whenever it is above 0.
        softmax_scale: By default 1 / sqrt(D).
        causal: Query i sees the keys j <= i + Lk - Lq.
        window_size: (left, right): how many keys a query sees on each side of its own. A negative
            side is open.
        softcap: If above 0, replace the score s with softcap * tanh(s / softcap).
        alibi_slopes: (H,) or (B, H): add -slope * |i + Lk - Lq - j|. They get no gradient.
        deterministic: Has no effect.
        return_attn_probs: Return (out, softmax_lse, S_dmask).

    Returns:
        out, (B, Lq, H, Dv), with zeros in rows that see no key. softmax_lse is (B, H, Lq), and +inf
        in those rows. S_dmask is empty without dropout. With it, it holds each weight over its
        row's largest, the dropped ones negated, as (B, H, Lq, Lk) with both lengths rounded up to a
        multiple of 128.
    """
    call = {"q": q, "k": k, "v": v}
    add_options(call, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _serve(call, DENSE, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`flash_attn_func` with q, k and v stacked as (B, L, 3, H, D)."""
    q, k, v = unstack("qkv", qkv, DENSE)
    call = {"q": q, "k": k, "v": v}
    add_options(call, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _serve(call, DENSE, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`flash_attn_func` with k and v stacked as (B, Lk, 2, Hk, D)."""
    k, v = unstack("kv", kv, DENSE)
    call = {"q": q, "k": k, "v": v}
    add_options(call, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _serve(call, DENSE, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Result:
    """`flash_attn_func` within each of B sequences that are laid end to end.

    q is (query tokens, H, D), k and v are (key tokens, Hk, D), and each `cu_seqlens` holds B + 1
    offsets. Tokens that no sequence owns get zeros, in the output and in the gradients.
    softmax_lse is (H, query tokens).

    With `block_table`, (B, pages), k and v are (pages, page size, Hk, D), the differences of
    `cu_seqlens_k` are the lengths, and there is no gradient.
    """
    call = {"q": q, "k": k, "v": v, "_offsets": (cu_seqlens_q, cu_seqlens_k)}
    add_options(call, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    if block_table is None:
        return _serve(call, PACKED, return_attn_probs)
    check_axes("block_table", block_table, "batch", "pages")
    del call["_offsets"]
    storage = Storage(cu_seqlens_q, cu_seqlens_k, page_table=block_table)
    if return_attn_probs:
        return _extension.forward(call, storage, True)[:3]
    return attend(call, storage)[0]


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`flash_attn_varlen_func` with q, k and v stacked as (tokens, 3, H, D)."""
    q, k, v = unstack("qkv", qkv, PACKED)
    call = {"q": q, "k": k, "v": v, "_offsets": (cu_seqlens, cu_seqlens)}
    add_options(call, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _serve(call, PACKED, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`flash_attn_varlen_func` with k and v stacked as (key tokens, 2, Hk, D)."""
    k, v = unstack("kv", kv, PACKED)
    call = {"q": q, "k": k, "v": v, "_offsets": (cu_seqlens_q, cu_seqlens_k)}
    add_options(call, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _serve(call, PACKED, return_attn_probs)


def flash_attn_unpadded_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    return_attn_probs: bool = False,
    deterministic: bool = False,
) -> Result:
    """The 1.x form of `flash_attn_varlen_func`, in which `causal` keeps the keys j <= i."""
    call = {"q": q, "k": k, "v": v, "_offsets": (cu_seqlens_q, cu_seqlens_k), "q_start": 0}
    add_options(call, dropout_p, softmax_scale, causal)
    return _serve(call, PACKED, return_attn_probs)


def flash_attn_unpadded_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    return_attn_probs: bool = False,
    deterministic: bool = False,
) -> Result:
    """`flash_attn_unpadded_func` with q, k and v stacked as (tokens, 3, H, D)."""
    q, k, v = unstack("qkv", qkv, PACKED)
    call = {"q": q, "k": k, "v": v, "_offsets": (cu_seqlens, cu_seqlens), "q_start": 0}
    add_options(call, dropout_p, softmax_scale, causal)
    return _serve(call, PACKED, return_attn_probs)


def flash_attn_unpadded_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    return_attn_probs: bool = False,
    deterministic: bool = False,
) -> Result:
    """`flash_attn_unpadded_func` with k and v stacked as (key tokens, 2, Hk, D)."""
    k, v = unstack("kv", kv, PACKED)
    call = {"q": q, "k": k, "v": v, "_offsets": (cu_seqlens_q, cu_seqlens_k), "q_start": 0}
    add_options(call, dropout_p, softmax_scale, causal)
    return _serve(call, PACKED, return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Append k and v to a cache, in place, and attend over it. There is no gradient.

    Every error, such as an append past the capacity, comes before anything is written. On a GPU
    `rapt.check` raises those that lie in a tensor's values. The
    arguments that are not listed are those of `flash_attn_func`.

    Args:
        q: (B, Lq, H, D).
        k_cache: (rows, capacity, Hk, D), or (pages, page size, Hk, D) with `block_table`.
        v_cache: The same, with Dv channels.
        k: (B, new tokens, Hk, D), to be stored from slot cache_seqlens[b] on.
        v: (B, new tokens, Hk, Dv).
        rotary_cos: (positions, R / 2): rotates the first R channels of q and k. New key t has the
            position cache_seqlens[b] + t. Query t has that position too if the call is causal or
            has a window; otherwise every query has cache_seqlens[b].
        rotary_sin: The sines of the same angles.
        cache_seqlens: An int, or (B,): how many slots are filled before the append. It is not
            changed. By default, all.
        cache_batch_idx: (B,): each sequence's row of the cache, or of `block_table`.
        cache_leftpad: (B,): how many of the filled slots, from the first, are padding.
        block_table: (B, pages): each sequence's pages, in order.
        rotary_interleaved: Pair the channels (2m, 2m + 1), and not (m, m + R / 2).
        num_splits: Has no effect.
        return_softmax_lse: Return (out, softmax_lse).
    """
    call = {
        "q": q, "k_cache": k_cache, "v_cache": v_cache, "cache_seqlens": cache_seqlens,
        "cache_batch_idx": cache_batch_idx, "cache_leftpad": cache_leftpad,
        "block_table": block_table, "rotary_cos": rotary_cos, "rotary_sin": rotary_sin,
        "rotary_interleaved": rotary_interleaved,
    }  # fmt: skip
    add_options(call, 0.0, softmax_scale, causal, window_size, softcap, alibi_slopes)
    out, lse = _kvcache.append_and_attend(call, k, v)
    return (out, mark_empty_rows(lse)) if return_softmax_lse else out
