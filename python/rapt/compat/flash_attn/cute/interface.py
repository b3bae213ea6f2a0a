"""FlashAttention 4's functions, with its signatures.

The arguments that earlier generations have too mean what they do there. Those that tune or schedule
its kernels have no effect, and nor have the `aux` ones, which only a CuTe function would read.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from rapt._calls import Call
from rapt.compat._tensors import check_tensor
from rapt.compat.flash_attn._attend import attend, combine, differentiate
from rapt.compat.flash_attn._storage import Storage
from rapt.compat.flash_attn._translate import Window, add_scoring, check_given, refuse, write_into

__all__ = [
    "TensorwiseScales",
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "get_scheduler_metadata",
]

Result = tuple[Tensor, Tensor | None]

_BATCH = Storage()
_LARGEST_HEAD = 1024
_LATENT_HEAD = 512
_IN_CUTE = (
    "Rapt cannot run a function that is written in the CuTe language; "
    "expected a Python function, as the mask or score_mod of rapt.attention"
)
_SPARSE = "Rapt does not take FlashAttention 4's sparse forms; expected a mask of rapt.attention"


class TensorwiseScales(NamedTuple):
    """What float8 inputs are multiplied by, each (B, Hk). None is 1."""

    q: Tensor | None = None
    k: Tensor | None = None
    v: Tensor | None = None


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None = None,
    gather_kv_indices: Tensor | None = None, softmax_scale: float | None = None,
    causal: bool = False, window_size: Window = (None, None), learnable_sink: Tensor | None = None,
    softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None,
    deterministic: bool = False, score_mod: object = None, score_mod_bwd: object = None,
    mask_mod: object = None, aux_tensors: object = None, aux_scalars: object = None,
    block_sparse_tensors: object = None, block_sparse_tensors_bwd: object = None,
    return_lse: bool = False, gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None, config: object = None,
    scales: TensorwiseScales | None = None,
) -> Result:  # fmt: skip
    """Attention over a batch of equal lengths. The last query is aligned with the last key.

    Args:
        window_size: A side that is None or negative is open.
        learnable_sink: (H,): one more logit for each head, in the denominator alone.

    Returns:
        (out, lse). The lse is None unless it is asked for, or an input requires a gradient. With
        `qv` its heads come after its tokens.
    """
    _refuse_kernels(score_mod, score_mod_bwd, mask_mod, block_sparse_tensors, gather_kv_indices)
    refuse(_SPARSE, block_sparse_tensors_bwd=block_sparse_tensors_bwd)
    call = {"q": q, "k": k, "v": v}
    add_scoring(call, softmax_scale, causal, window_size, softcap)
    return _forward(call, _BATCH, qv, learnable_sink, scales, return_lse)


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None = None, cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None, max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None, min_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None, seqused_k: Tensor | None = None,
    gather_kv_indices: Tensor | None = None, page_table: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: Window = (None, None),
    learnable_sink: Tensor | None = None, softcap: float = 0.0, num_splits: int = 1,
    pack_gqa: bool | None = None, deterministic: bool = False, score_mod: object = None,
    score_mod_bwd: object = None, mask_mod: object = None, block_sparse_tensors: object = None,
    aux_tensors: object = None, aux_scalars: object = None, return_lse: bool = False,
    scheduler_metadata: object = None, seqlen_k_per_split: int | None = None,
    disable_scheduler_metadata: bool = False, gather_bwd_recompute_p: bool = False,
    gather_bwd_token_chunk: int | None = None, config: object = None,
    scales: TensorwiseScales | None = None,
) -> Result:  # fmt: skip
    """`flash_attn_func` over ragged sequences. With `page_table` there is no gradient."""
    _refuse_kernels(score_mod, score_mod_bwd, mask_mod, block_sparse_tensors, gather_kv_indices)
    call = {"q": q, "k": k, "v": v}
    add_scoring(call, softmax_scale, causal, window_size, softcap)
    storage = Storage(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, None, page_table)
    return _forward(call, storage, qv, learnable_sink, scales, return_lse)


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None,
    out_dtype: torch.dtype | None = None, cu_seqlens: Tensor | None = None,
    seqused: Tensor | None = None, virtual_batch_idx: Tensor | None = None, return_lse: bool = True,
) -> Result:  # fmt: skip
    """Merges (parts, ..., H, Dv) by (parts, ..., H). Every row is merged, in use or not."""
    merged, lse = combine(out_partial, lse_partial, out, out_dtype)
    return merged, lse if return_lse else None


def get_scheduler_metadata(*sizes: object, **options: object) -> None:
    """None, which is what a call takes by default: Rapt divides its work without help."""


def _flash_attn_fwd(
    q: Tensor | None, k: Tensor | None, v: Tensor, qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None, cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None, seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None, max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None, page_table: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, softcap: float | None = None,
    window_size_left: int | None = None, window_size_right: int | None = None,
    learnable_sink: Tensor | None = None, tile_mn: object = None, mma_pv_is_rs: bool | None = None,
    intra_wg_overlap: bool | None = None, num_splits: int = 1, pack_gqa: bool | None = None,
    _arch: int | None = None, score_mod: object = None, mask_mod: object = None,
    block_sparse_tensors: object = None, return_lse: bool = False, out: Tensor | None = None,
    lse: Tensor | None = None, aux_tensors: object = None, aux_scalars: object = None,
    scales: TensorwiseScales | None = None, gather_kv_indices: Tensor | None = None,
    scheduler_metadata: object = None, seqlen_k_per_split: int | None = None,
    disable_scheduler_metadata: bool = False, gather_bwd_recompute_p: bool = False,
    *, config: object = None,
) -> tuple[Tensor, Tensor | None, None, None, None]:  # fmt: skip
    """`flash_attn_varlen_func`, into `out` and `lse`. The other results are of sparse calls."""
    _refuse_kernels(score_mod, None, mask_mod, block_sparse_tensors, gather_kv_indices)
    call = {"q": q, "k": k, "v": v}
    add_scoring(call, softmax_scale, causal, (window_size_left, window_size_right), softcap)
    storage = Storage(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, None, page_table)
    result, sums = _forward(
        call, storage, qv, learnable_sink, scales, return_lse or lse is not None
    )
    check_given("out", out, result.shape)
    lse = None if sums is None else write_into("lse", lse, sums)
    return write_into("out", out, result), lse, None, None, None


def _flash_attn_bwd(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, dout: Tensor, lse: Tensor,
    softmax_scale: float | None = None, causal: bool = False, softcap: float = 0.0,
    window_size_left: int | None = None, window_size_right: int | None = None,
    m_block_size: int = 64, n_block_size: int = 128, num_threads: int = 256, pack_gqa: bool = False,
    num_stages_Q: int = 2, num_stages_dO: int = 2, SdP_swapAB: bool = False,
    dKV_swapAB: bool = False, dQ_swapAB: bool = False, AtomLayoutMSdP: int = 2,
    AtomLayoutNdKV: int = 2, AtomLayoutMdQ: int = 2, V_in_regs: bool = False,
    cu_seqlens_q: Tensor | None = None, cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None, seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None, max_seqlen_k: int | None = None, deterministic: bool = False,
    dq: Tensor | None = None, dk: Tensor | None = None, dv: Tensor | None = None,
    score_mod: object = None, score_mod_bwd: object = None, mask_mod: object = None,
    aux_tensors: object = None, aux_scalars: object = None, block_sparse_tensors: object = None,
    dlse: Tensor | None = None, learnable_sink: Tensor | None = None, *, config: object = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """dq, dk and dv, and the sink's gradient if there is one."""
    _refuse_kernels(score_mod, score_mod_bwd, mask_mod, block_sparse_tensors, None)
    call = {"q": q, "k": k, "v": v}
    add_scoring(call, softmax_scale, causal, (window_size_left, window_size_right), softcap)
    storage = Storage(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    check_tensor("q", q)
    check_given("learnable_sink", learnable_sink, q.shape[-2:-1])
    *gradients, products = differentiate(call, storage, dout, out, lse, (dq, dk, dv), dlse)
    if learnable_sink is None:
        return tuple(gradients)
    # The lse has the sink in it already, so the other gradients have no need of it.
    with torch.no_grad():
        pulls = -products if dlse is None else dlse - products
        terms = torch.where(lse.isinf(), 0, (learnable_sink[:, None] - lse).exp() * pulls)
        return *gradients, terms.movedim(-2, 0).flatten(1).sum(1).to(learnable_sink.dtype)


def _validate_head_dims(
    head_dim: int, head_dim_v: int, compute_capability: int, alignment: int
) -> None:
    """Libraries ask this before they choose FlashAttention 4, and catch its AssertionError."""
    if max(head_dim, head_dim_v) > _LARGEST_HEAD:
        raise AssertionError(
            f"the head sizes are {head_dim} and {head_dim_v}; Rapt takes up to {_LARGEST_HEAD}"
        )


def _refuse_kernels(
    score_mod: object, score_mod_bwd: object, mask_mod: object, blocks: object, indices: object
) -> None:
    refuse(_IN_CUTE, score_mod=score_mod, score_mod_bwd=score_mod_bwd, mask_mod=mask_mod)
    refuse(_SPARSE, block_sparse_tensors=blocks, gather_kv_indices=indices)


def _forward(
    call: Call,
    storage: Storage,
    qv: Tensor | None,
    sinks: Tensor | None,
    scales: TensorwiseScales | None,
    return_lse: bool,
) -> Result:
    if not isinstance(scales, TensorwiseScales):
        refuse(
            "Rapt has no scales for blocks of channels; expected TensorwiseScales", scales=scales
        )
    descales: Any = (None, None, None) if scales is None else tuple(scales)
    inputs = call["q"], call["k"], call["v"], qv, sinks
    call["return_lse"] = bool(return_lse) or any(getattr(x, "requires_grad", False) for x in inputs)
    if sinks is not None:
        call["sinks"] = sinks
    is_latent = qv is not None or (call["k"] is call["v"] and _has_latent_head(call["v"]))
    if call["q"] is None and qv is not None:
        # Without a rotary part, the values are the whole keys.
        call["q"], call["k"], qv = qv, call["v"], None
        descales = descales[0], descales[2], descales[2]
    out, lse = attend(call, storage, qv, descales)
    return out, lse.mT.contiguous() if is_latent and lse is not None else lse


def _has_latent_head(v: object) -> bool:
    return isinstance(v, Tensor) and v.shape[-1:] == (_LATENT_HEAD,)
