"""Attention over a KV cache, and writes to one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from rapt import _cached_call, _scalars
from rapt._arrays import from_list, is_on_gpu, is_tensor, mover_to
from rapt._cached_call import CachedCall, normal_scale
from rapt._forward import forward
from rapt._typing import (
    AnyArray,
    ArrayT,
    CacheOptions,
    CacheScale,
    Layout,
    MaskFunction,
    Offsets,
    PageTable,
    ScoreFunction,
    Window,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack


@overload
def attention_cached(
    q: ArrayT,
    k_cache: ArrayT,
    v_cache: ArrayT,
    kv_lengths: Offsets,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[CacheOptions],
) -> ArrayT: ...
@overload
def attention_cached(
    q: ArrayT,
    k_cache: ArrayT,
    v_cache: ArrayT,
    kv_lengths: Offsets,
    *,
    return_lse: Literal[True],
    **options: Unpack[CacheOptions],
) -> tuple[ArrayT, ArrayT]: ...
@overload
def attention_cached(
    q: ArrayT,
    k_cache: ArrayT,
    v_cache: ArrayT,
    kv_lengths: Offsets,
    *,
    return_lse: bool,
    **options: Unpack[CacheOptions],
) -> ArrayT | tuple[ArrayT, ArrayT]: ...
def attention_cached(
    q: ArrayT,
    k_cache: ArrayT,
    v_cache: ArrayT,
    kv_lengths: Offsets,
    *,
    page_table: PageTable | None = None,
    cu_seqlens_q: Offsets | None = None,
    k_scale: CacheScale | None = None,
    v_scale: CacheScale | None = None,
    new_token_mask: AnyArray | None = None,
    layout: Layout = "bshd",
    causal: bool = False,
    window: Window | None = None,
    q_start: int | Sequence[int] | AnyArray | None = None,
    key_mask: AnyArray | None = None,
    mask: AnyArray | MaskFunction | None = None,
    bias: AnyArray | Sequence[AnyArray] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi: AnyArray | Sequence[float] | None = None,
    sinks: AnyArray | Sequence[float] | None = None,
    score_mod: ScoreFunction | None = None,
    dropout: float = 0.0,
    seed: int | AnyArray | None = None,
    return_lse: bool = False,
    out: AnyArray | None = None,
    backend: str | None = None,
) -> Any:
    """Attention over the first kv_lengths[b] keys of each sequence in a dense or paged cache.

    It never writes the cache, so store the new tokens first, with `write_cache`. Slots past a
    length affect nothing, whatever they hold. There is no gradient, and a tensor that needs one
    is an error.

    The other options are those of `attention`. Their j counts from each sequence's own first key,
    so an axis over keys has size 1, or at least the longest length.

    Args:
        q: (B, Lq, H, D), or (tokens, H, D) with `cu_seqlens_q`.
        k_cache: (rows, slots, Hk, D), or (rows, Hk, slots, D) if `layout` is "bhsd", with any
            strides. Its type is one that `attention` takes for k or, unless q is float64, int8 or
            float8_e4m3fn.
        v_cache: The same, with Dv channels. It may be a view of k_cache.
        kv_lengths: (B,): how many keys each sequence has, the new ones included.
        page_table: (B, pages): key j is in slot j % slots of row page_table[b, j // slots].
            Entries past a length are not read. Without a table, row b holds sequence b.
            A packed table, (pages,), lists just the pages that the lengths reach, end to end.
        cu_seqlens_q: B + 1 offsets into q, as in `attention_packed`. With them, chunks of prompts
            and single tokens share a call.
        k_scale: A number, or (Hk,): a key is its stored value times this. int8 needs one.
        v_scale: The same for the values.
        new_token_mask: Bool, (Lq, Lq), or (B, H, Lq, Lq) with any axes of size 1: which of the last
            Lq keys each query sees. It hides no earlier key.

    Returns:
        What `attention` does or, with `cu_seqlens_q`, what `attention_packed` does.

    Raises:
        rapt.Error: An argument is wrong, such as a length past the capacity, or a page number out
            of range that a length reaches. On a GPU those are raised by `rapt.check`.
    """
    call = CachedCall(
        q, k_cache, v_cache, layout, causal, window, q_start, key_mask, mask, bias, scale, softcap,
        alibi, sinks, score_mod, dropout, seed, backend,
        kv_lengths=kv_lengths, page_table=page_table, cu_seqlens_q=cu_seqlens_q,
        k_scale=k_scale, v_scale=v_scale, new_token_mask=new_token_mask,
    )  # fmt: skip
    call.normalise()
    wants_lse = _scalars.flag("return_lse", return_lse)
    if is_tensor(q):
        import rapt._torch.caches as caches

        return caches.attend(call, wants_lse, out)
    call.complete()
    return forward(call, wants_lse, out, _cached_call.describe)


def write_cache(
    k_cache: ArrayT,
    v_cache: ArrayT,
    k: ArrayT,
    v: ArrayT,
    slots: AnyArray | Sequence[int] | Sequence[Sequence[int]],
    *,
    layout: Layout = "bshd",
    k_scale: CacheScale | None = None,
    v_scale: CacheScale | None = None,
) -> None:
    """Store each token of k and v in its slot of a cache, in place.

    Numbers are divided by their scale and rounded to the cache's type, to nearest even. With a
    scale, the 8-bit types saturate. float8 stores NaN for NaN and for an infinity. Tokens that
    already have the cache's 8-bit type are copied as they are.

    Args:
        k_cache: (rows, slots, Hk, D), as for `attention_cached`.
        v_cache: (rows, slots, Hk, Dv). If it is some channels of k_cache, then v must equal those
            channels of k.
        k: (..., tokens, Hk, D), in any float type. It cannot need a gradient.
        v: (..., tokens, Hk, Dv).
        slots: Integers, (..., tokens): row * slots in a row + offset, or -1 to skip the token.
        layout: "bhsd" puts heads before slots in the caches, and before tokens in k and v.
        k_scale: A number, or (Hk,), as `attention_cached` will be given. int8 needs one.
        v_scale: The same for the values.

    Raises:
        rapt.Error: An argument is wrong, such as a slot that is out of range or named twice, a
            number that is not finite for int8, or one past float8's range with no scale. Nothing
            has been written. On a GPU those are raised by `rapt.check`.
    """
    others = {
        "slots": from_list("slots", slots, int),
        "k_scale": normal_scale("k_scale", k_scale),
        "v_scale": normal_scale("v_scale", v_scale),
    }
    order = _scalars.layout("layout", layout)
    if is_tensor(k_cache):
        import rapt._torch.caches as caches

        caches.write(k_cache, v_cache, k, v, **others, layout=order)
        return
    if is_on_gpu(k_cache):
        move = mover_to(k_cache)
        others = {name: move(name, x, False) for name, x in others.items()}
    _cached_call.write(k_cache, v_cache, k, v, **others, layout=order)
