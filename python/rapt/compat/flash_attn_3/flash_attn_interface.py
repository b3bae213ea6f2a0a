"""FlashAttention 3's functions, with its signatures.

The arguments that flash-attn 2 has too mean what they do there. `num_splits`, `pack_gqa`,
`deterministic`, `sm_margin`, `scheduler_metadata` and the `max_seqlen` arguments have no effect.
"""

import torch
from torch import Tensor

from rapt import _scalars
from rapt._calls import Call
from rapt._errors import ArgumentError
from rapt.compat._tensors import check_axes, check_tensor
from rapt.compat.flash_attn import _kvcache
from rapt.compat.flash_attn._attend import attend, combine, differentiate
from rapt.compat.flash_attn._storage import Storage
from rapt.compat.flash_attn._translate import (
    DENSE,
    add_scoring,
    check_given,
    refuse,
    unstack,
    write_into,
)
from rapt.compat.flash_attn._version import as_operator

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

Result = Tensor | tuple[Tensor, Tensor]
Four = tuple[Tensor, Tensor, Tensor, Tensor]

_BATCH = Storage()


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None = None, causal: bool = False,
    qv: Tensor | None = None, q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0, softcap: float = 0.0, num_splits: int = 1,
    pack_gqa: bool | None = None, deterministic: bool = False, sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Result:  # fmt: skip
    """Attention over a batch of equal lengths. The last query is aligned with the last key.

    Args:
        qv: (B, Lq, H, Dv): adds qv . v to each product. The default scale is 1 / sqrt(D + Dv).
        q_descale: (B, Hk): multiplies a float8 q. So do the other two for k and v. The result of
            float8 inputs is bfloat16.
        attention_chunk: If above 0, a query sees only the keys in its own chunk of that size.
        return_attn_probs: Return (out, softmax_lse), which is -inf in rows that see no key.
    """
    call: Call = {"q": q, "k": k, "v": v, "return_lse": bool(return_attn_probs)}
    add_scoring(call, softmax_scale, causal, window_size, softcap)
    out, lse = attend(call, _BATCH, qv, (q_descale, k_descale, v_descale), attention_chunk)
    return (out, lse) if return_attn_probs else out


def flash_attn_qkvpacked_func(
    qkv: Tensor, softmax_scale: float | None = None, causal: bool = False,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0, softcap: float = 0.0, deterministic: bool = False,
    num_heads_q: int | None = None, sm_margin: int = 0, return_attn_probs: bool = False,
) -> Result:  # fmt: skip
    """`flash_attn_func` on (B, L, 3, H, D) or, with `num_heads_q`, on (B, L, H + 2 Hk, D)."""
    check_tensor("qkv", qkv)
    if num_heads_q is None or qkv.ndim == 5:
        q, k, v = unstack("qkv", qkv, DENSE)
    else:
        check_axes("qkv", qkv, *DENSE)
        heads = _scalars.at_least(1, "num_heads_q", num_heads_q)
        others = qkv.shape[2] - heads
        if others <= 0 or others % 2:
            raise ArgumentError(
                f"num_heads_q is {heads}; expected it to leave k and v equal shares of qkv's "
                f"{qkv.shape[2]} heads"
            )
        q, k, v = qkv.tensor_split((heads, heads + others // 2), 2)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size,
        attention_chunk, softcap, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | Tensor | None, max_seqlen_k: int | Tensor | None,
    seqused_q: Tensor | None = None, seqused_k: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, qv: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0, softcap: float = 0.0, num_splits: int = 1,
    pack_gqa: bool | None = None, deterministic: bool = False, sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Result:  # fmt: skip
    """`flash_attn_func` within sequences that are laid end to end, or in a batch without offsets.

    `seqused_q` and `seqused_k`, (B,), count each sequence's leading tokens that are in use. The
    others get zeros, in the output and in the gradients.
    """
    call: Call = {"q": q, "k": k, "v": v, "return_lse": bool(return_attn_probs)}
    add_scoring(call, softmax_scale, causal, window_size, softcap)
    storage = Storage(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    out, lse = attend(call, storage, qv, (q_descale, k_descale, v_descale), attention_chunk)
    return (out, lse) if return_attn_probs else out


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    qv: Tensor | None = None, rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None, cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None, page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None, cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None, rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0,
    rotary_interleaved: bool = True, scheduler_metadata: Tensor | None = None, num_splits: int = 0,
    pack_gqa: bool | None = None, sm_margin: int = 0, return_softmax_lse: bool = False,
) -> Tensor | Four:  # fmt: skip
    """Append k and v to a cache, in place, and attend over it. There is no gradient.

    Args:
        page_table: flash-attn 2's `block_table`.
        cu_seqlens_q: Offsets into a q of (tokens, H, D).
        cu_seqlens_k_new: Offsets into a k and a v of (tokens, Hk, D).
        rotary_seqlens: (B,): the first rotary position, in place of `cache_seqlens`.
        return_softmax_lse: Return out, softmax_lse and two empty tensors.
    """
    call = {
        "q": q, "k_cache": k_cache, "v_cache": v_cache, "cache_seqlens": cache_seqlens,
        "cache_batch_idx": cache_batch_idx, "cache_leftpad": cache_leftpad,
        "block_table": page_table, "rotary_cos": rotary_cos, "rotary_sin": rotary_sin,
        "rotary_interleaved": rotary_interleaved,
    }  # fmt: skip
    add_scoring(call, softmax_scale, causal, window_size, softcap)
    out, lse = _kvcache.step(
        call, k, v, qv=qv, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k_new=cu_seqlens_k_new,
        rotary_seqlens=rotary_seqlens, descales=(q_descale, k_descale, v_descale),
        attention_chunk=attention_chunk,
    )  # fmt: skip
    return _with_no_splits(out, lse) if return_softmax_lse else out


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Merges (parts, B, L, H, Dv) by (parts, B, L, H), where -inf marks an empty part."""
    return combine(out_partial, lse_partial, out, out_dtype)


def get_scheduler_metadata(
    batch_size: int, max_seqlen_q: int, max_seqlen_k: int, num_heads_q: int, num_heads_kv: int,
    headdim: int, cache_seqlens: Tensor, qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None, cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None, cache_leftpad: Tensor | None = None,
    page_size: int | None = None, max_seqlen_k_new: int = 0, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), attention_chunk: int = 0, has_softcap: bool = False,
    num_splits: int = 0, pack_gqa: bool | None = None, sm_margin: int = 0,
) -> Tensor:  # fmt: skip
    """One zero, which no call reads: Rapt divides its work without help."""
    check_tensor("cache_seqlens", cache_seqlens)
    return cache_seqlens.new_zeros(1, dtype=torch.int32)


@as_operator
def _flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, k_new: Tensor | None = None, v_new: Tensor | None = None,
    qv: Tensor | None = None, out_: Tensor | None = None, cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None, cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None, seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None, max_seqlen_k: int | None = None,
    page_table: Tensor | None = None, kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None, rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None, seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, softmax_scale: float | None = None, causal: bool = False,
    window_size_left: int = -1, window_size_right: int = -1, attention_chunk: int = 0,
    softcap: float = 0.0, rotary_interleaved: bool = True, scheduler_metadata: Tensor | None = None,
    num_splits: int = 1, pack_gqa: bool | None = None, sm_margin: int = 0,
    *, out: Tensor | None = None, window_size: tuple[int, int] | None = None,
) -> Four:  # fmt: skip
    """All of the above. The last two names are those of earlier builds, which libraries use."""
    call: Call = {"q": q}
    window = window_size or (window_size_left, window_size_right)
    add_scoring(call, softmax_scale, causal, window, softcap)
    descales, out = (q_descale, k_descale, v_descale), out if out_ is None else out_
    for name, tensor in (("q", q), ("v", v)):
        check_tensor(name, tensor)
    check_given("out", out, (*q.shape[:-1], *v.shape[-1:]))
    if all(x is None for x in (k_new, v_new, kv_batch_idx, rotary_cos, rotary_sin)):
        call.update({"k": k, "v": v, "return_lse": True})
        storage = Storage(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, leftpad_k, page_table)
        result, lse = attend(call, storage, qv, descales, attention_chunk)
    else:
        refuse("k_new and kv_batch_idx need a cache; expected seqused_k", cu_seqlens_k=cu_seqlens_k)
        call.update({
            "k_cache": k, "v_cache": v, "cache_seqlens": seqused_k, "cache_batch_idx": kv_batch_idx,
            "cache_leftpad": leftpad_k, "block_table": page_table, "rotary_cos": rotary_cos,
            "rotary_sin": rotary_sin, "rotary_interleaved": rotary_interleaved,
        })  # fmt: skip
        result, lse = _kvcache.step(
            call, k_new, v_new, qv=qv, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k_new=cu_seqlens_k_new,
            rotary_seqlens=seqlens_rotary, descales=descales, attention_chunk=attention_chunk,
            seqused_q=seqused_q,
        )  # fmt: skip
    return _with_no_splits(write_into("out", out, result), lse)


@as_operator
def _flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None, cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None, sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None, max_seqlen_k: int | None = None,
    dq: Tensor | None = None, dk: Tensor | None = None, dv: Tensor | None = None,
    softmax_scale: float | None = None, is_causal: bool = False, window_size_left: int = -1,
    window_size_right: int = -1, softcap: float = 0.0, deterministic: bool = False,
    sm_margin: int = 0, *, causal: bool = False, window_size: tuple[int, int] | None = None,
) -> Tensor:  # fmt: skip
    """As flash-attn 2's. `sequed` is its spelling, and the last two names are earlier builds'."""
    call = {"q": q, "k": k, "v": v}
    window = window_size or (window_size_left, window_size_right)
    add_scoring(call, softmax_scale, is_causal or causal, window, softcap)
    storage = Storage(cu_seqlens_q, cu_seqlens_k, sequed_q, sequed_k)
    return differentiate(call, storage, dout, out, softmax_lse, (dq, dk, dv))[3]


def _with_no_splits(out: Tensor, lse: Tensor) -> Four:
    """The last two results would hold the outputs and lses of the splits."""
    return out, lse, lse.new_empty(0), lse.new_empty(0)
