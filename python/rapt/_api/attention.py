"""The native API."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, cast, overload

from rapt import _native, _torch
from rapt._api.backends import Explanation
from rapt._api.entry import run, with_options_of
from rapt._arrays import is_tensor, kind_of
from rapt._calls import ATTEND
from rapt._typing import ArrayT, Offsets, Options

if TYPE_CHECKING:
    from typing_extensions import Unpack


@overload
def attention(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[Options],
) -> ArrayT: ...
@overload
def attention(
    q: ArrayT, k: ArrayT, v: ArrayT, *, return_lse: Literal[True], **options: Unpack[Options]
) -> tuple[ArrayT, ArrayT]: ...
@overload
def attention(
    q: ArrayT, k: ArrayT, v: ArrayT, *, return_lse: bool, **options: Unpack[Options]
) -> ArrayT | tuple[ArrayT, ArrayT]: ...
@with_options_of(ATTEND)
def attention(q: ArrayT, k: ArrayT, v: ArrayT, **options: Any) -> Any:
    """Exact attention, softmax(scale * q @ k.T) @ v, in memory linear in the lengths.

    Arrays may be NumPy's, PyTorch's or any DLPack library's, with any strides. They are not
    copied, and the result is of q's kind. B stands for any number of batch axes.

    The call runs on q's device: the CPU, or an NVIDIA GPU. Lists, NumPy arrays and the tables of
    functions are copied to a GPU, and every other array must lie there. It is queued on PyTorch's
    current stream, and what only its kernels can check is raised by `rapt.check`.

    Query i has the position p = i + q_start. Its score for key j is scaled, capped, given ALiBi
    and the biases, passed through score_mod, and then hidden or not. Every option combines with
    every other. A row that sees no key gives zeros.

    Under PyTorch, the result and the lse have gradients, forward-mode tangents and second
    derivatives by q, k, v, the biases, the sinks, the scale and the tensors that score_mod reads.
    The call follows autocast, and works under torch.compile, torch.export and torch.func.

    Args:
        q: (B, Lq, H, D), in float32, bfloat16, float16 or float64. D is 1 to 1,024.
        k: (B, Lk, Hk, D), where Hk divides H. It has q's type, or 16 bits under a float32 q.
        v: (B, Lk, Hk, Dv), in k's type.
        layout: "bhsd" puts heads before tokens in q, k, v and the result.
        causal: Hide the keys j > p.
        window: (left, right) keeps p - left <= j <= p + right. None is an open side.
        q_start: An int, or one for each sequence. By default Lk - Lq, so that the last query
            meets the last key; 0 gives the alignment of PyTorch's SDPA.
        key_mask: (B, Lk), bool or 0/1: which keys exist. It moves no position.
        mask: True where a query may see a key. A bool array: (Lq, Lk), or (B, H, Lq, Lk) with any
            axes of size 1. Or a function of (b, h, p, j), such as those of `rapt.masks`. Or a
            `rapt.BlockMask`, which saves analysing the function at each call.
        bias: A float array to add, shaped as a mask array, or up to eight. -inf hides.
        scale: A number, or a tensor with no axes. By default 1 / sqrt(D).
        softcap: Replace the score s with softcap * tanh(s / softcap).
        alibi: Slopes, (H,) or (B, H): add -slope * |p - j|.
        sinks: (H,): one more logit for each head, which counts in the denominator alone.
        score_mod: A function of (score, b, h, p, j) that gives the new score. -inf hides.
        dropout: The probability, from 0 to 1, of zeroing each weight after the softmax. The rest
            are scaled by 1 / (1 - dropout). It applies whenever it is not 0, training or not.
        seed: Up to 64 bits that fix which weights are dropped, on every back end. By default one
            is drawn from PyTorch's generator or, if q is not a tensor, from the operating system.
            On a GPU it may be an integer array of one element, which the kernels read.
        return_lse: Also return each row's natural log-sum-exp, (B, H, Lq), in float32 (float64
            for float64 inputs). It is -inf, or the sink, for a row that sees no key. Dropout
            does not change it.
        out: Where to write the result, in any float type. It must not overlap an input, and
            cannot be given when a gradient is needed.
        backend: One of `rapt.backends()`, or "torch". By default, the fastest that fits.

    Returns:
        (B, Lq, H, Dv), contiguous in `layout` and of q's type; or `out`. With `return_lse`, a
        pair of that and the lse.

    Raises:
        rapt.Error: An argument is wrong. Nothing has been written, unless it is a
            `rapt.TableIndexError` from score_mod, or a fault of an earlier call on this GPU.
    """
    return run(ATTEND, q, {"q": q, "k": k, "v": v, **options})


@overload
def attention_packed(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    cu_seqlens_q: Offsets,
    cu_seqlens_k: Offsets,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[Options],
) -> ArrayT: ...
@overload
def attention_packed(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    cu_seqlens_q: Offsets,
    cu_seqlens_k: Offsets,
    *,
    return_lse: Literal[True],
    **options: Unpack[Options],
) -> tuple[ArrayT, ArrayT]: ...
@overload
def attention_packed(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    cu_seqlens_q: Offsets,
    cu_seqlens_k: Offsets,
    *,
    return_lse: bool,
    **options: Unpack[Options],
) -> ArrayT | tuple[ArrayT, ArrayT]: ...
@with_options_of(ATTEND)
def attention_packed(
    q: ArrayT, k: ArrayT, v: ArrayT, cu_seqlens_q: Offsets, cu_seqlens_k: Offsets, **options: Any
) -> Any:
    """Attention within each of B sequences that are laid end to end.

    The options are those of `attention`. Their i and j count from each sequence's own first query
    and key, so a token axis of a mask or a bias has size 1, or at least the longest length.

    Args:
        q: (query tokens, H, D).
        k: (key tokens, Hk, D).
        v: (key tokens, Hk, Dv).
        cu_seqlens_q: B + 1 integers that never decrease. Sequence b owns the queries from
            cu_seqlens_q[b] up to cu_seqlens_q[b + 1].
        cu_seqlens_k: The same for the keys.

    Returns:
        (query tokens, H, Dv), with zeros in rows that no sequence owns. With `return_lse`, a pair
        of that and the lse, (H, query tokens).
    """
    offsets = cu_seqlens_q, cu_seqlens_k
    return run(ATTEND, q, {"q": q, "k": k, "v": v, "_offsets": offsets, **options})


@with_options_of(ATTEND)
def explain(q: ArrayT, k: ArrayT, v: ArrayT, **options: Any) -> Explanation:
    """Say which back end `attention` would run these arguments on, without running it.

    The inputs are checked as `attention` checks them, but functions are only traced, so no table
    is read. `return_lse` and `out` do not bear on the choice.
    """
    call = {"q": q, "k": k, "v": v, **options, "out": None, "return_lse": False}
    if call.get("seed") is None:
        call["seed"] = 0  # A draw would move the generator on.
    if is_tensor(q):
        chosen, reason, others = _torch.route.explain(cast(Any, q), call)
    else:
        lender = kind_of("q", q).lender
        chosen, reason, others = _native.explain(_native.Arguments(lender, ATTEND, q, call))
    if chosen != _torch.UNFUSED:
        others[_torch.UNFUSED] = _torch.NOT_FUSED
    return Explanation(chosen, reason, others)
