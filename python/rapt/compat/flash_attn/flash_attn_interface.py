"""flash-attn's attention functions, with its signatures.

Each option is spelled out, since callers such as Transformers look for features in the signature.
`deterministic` and the `max_seqlen` arguments are hints that Rapt has no use for: its results are
always deterministic, and it reads the lengths from the offsets.
"""

from typing import NoReturn

from torch import Tensor

from rapt._errors import UnsupportedError
from rapt.compat.flash_attn._translate import (
    DENSE,
    PACKED,
    Result,
    attend,
    options,
    options_1x,
    unstack,
)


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
        in those rows. S_dmask is empty without dropout. With it, it holds the weights, the dropped
        ones negated, as (B, H, Lq, Lk) with both lengths rounded up to a multiple of 128.
    """
    keywords = options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return attend((q, k, v), None, keywords, return_attn_probs)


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
    keywords = options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return attend(unstack("qkv", qkv, DENSE), None, keywords, return_attn_probs)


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
    keywords = options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return attend((q, *unstack("kv", kv, DENSE)), None, keywords, return_attn_probs)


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
    softmax_lse is (H, query tokens). `block_table` must be None.
    """
    if block_table is not None:
        raise UnsupportedError(
            "block_table is given, but Rapt does not read paged keys and values; "
            "expected None, with k and v packed as (tokens, heads, channels)"
        )
    keywords = options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return attend((q, k, v), (cu_seqlens_q, cu_seqlens_k), keywords, return_attn_probs)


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
    keywords = options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    parts = unstack("qkv", qkv, PACKED)
    return attend(parts, (cu_seqlens, cu_seqlens), keywords, return_attn_probs)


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
    keywords = options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    parts = (q, *unstack("kv", kv, PACKED))
    return attend(parts, (cu_seqlens_q, cu_seqlens_k), keywords, return_attn_probs)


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
    keywords = options_1x(dropout_p, softmax_scale, causal)
    return attend((q, k, v), (cu_seqlens_q, cu_seqlens_k), keywords, return_attn_probs)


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
    keywords = options_1x(dropout_p, softmax_scale, causal)
    parts = unstack("qkv", qkv, PACKED)
    return attend(parts, (cu_seqlens, cu_seqlens), keywords, return_attn_probs)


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
    keywords = options_1x(dropout_p, softmax_scale, causal)
    parts = (q, *unstack("kv", kv, PACKED))
    return attend(parts, (cu_seqlens_q, cu_seqlens_k), keywords, return_attn_probs)


def flash_attn_with_kvcache(*args: object, **kwargs: object) -> NoReturn:
    """Not supported. The name exists because programs import it whether or not they call it."""
    raise UnsupportedError(
        "Rapt does not provide flash_attn_with_kvcache; write the new keys and values to the cache "
        "yourself and call flash_attn_func on its filled part"
    )
