"""Attention over a KV cache, and writes to one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from rapt._api.entry import run, with_options_of
from rapt._calls import ATTEND_CACHED, WRITE_CACHE
from rapt._typing import AnyArray, ArrayT, CacheOptions, Offsets, WriteOptions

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
@with_options_of(ATTEND_CACHED)
def attention_cached(
    q: ArrayT, k_cache: ArrayT, v_cache: ArrayT, kv_lengths: Offsets, **options: Any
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
        k_scale: A number, or (Hk,): a key is its stored value times this. int8 needs one. An 8-bit
            cache may instead have the token scales that `write_cache` found.
        v_scale: The same for the values.
        new_token_mask: Bool, (Lq, Lq), or (B, H, Lq, Lq) with any axes of size 1: which of the last
            Lq keys each query sees. It hides no earlier key.

    Returns:
        What `attention` does or, with `cu_seqlens_q`, what `attention_packed` does.

    Raises:
        rapt.Error: An argument is wrong, such as a length past the capacity, or a page number out
            of range that a length reaches. On a GPU those are raised by `rapt.check`.
    """
    call = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "kv_lengths": kv_lengths, **options}
    return run(ATTEND_CACHED, q, call)


@with_options_of(WRITE_CACHE)
def write_cache(
    k_cache: ArrayT,
    v_cache: ArrayT,
    k: ArrayT,
    v: ArrayT,
    slots: AnyArray | Sequence[int] | Sequence[Sequence[int]],
    **options: Unpack[WriteOptions],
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
        k_scale: A number, or (Hk,), as `attention_cached` will be given. int8 needs one. For an
            8-bit cache it may instead be token scales: a float32 array with k_cache's shape but for
            its channels. A scale that fits each token and KV head is then found, and stored there.
        v_scale: The same for the values.

    Raises:
        rapt.Error: An argument is wrong, such as a slot that is out of range or named twice, a
            number that is not finite for int8, or one past float8's range with no scale. Nothing
            has been written. On a GPU those are raised by `rapt.check`.
    """
    call = {"k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "slots": slots, **options}
    run(WRITE_CACHE, k_cache, call)
