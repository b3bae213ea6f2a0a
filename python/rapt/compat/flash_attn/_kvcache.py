"""`flash_attn_with_kvcache`: rotating, appending to a cache, and attending over it.

What flash-attn 2 takes is one native call. What the third generation adds takes three: a rehearsal
of attention, which finds its errors, then a write, and then attention.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from rapt import _scalars
from rapt._calls import WRITE_CACHE, Call
from rapt._calls.operations import APPEND_STEP, READ_STEP
from rapt._errors import ArgumentError
from rapt._torch import route
from rapt.compat._count import served
from rapt.compat._tensors import check_axes, check_tensor
from rapt.compat.flash_attn._attend import Descales, attend, is_float8
from rapt.compat.flash_attn._dead_end import without_gradient
from rapt.compat.flash_attn._storage import (
    PAGED,
    Storage,
    check_integers,
    count_sequences,
    own_rows,
)
from rapt.compat.flash_attn._translate import DENSE, PACKED, outside_autocast
from rapt.compat.flash_attn.layers._rotation import locate, rotate

# `write_cache` skips a token whose slot is the first, and writes nothing if any has the second.
_SKIPPED, _FAULTY = -1, -2


def append_and_attend(call: Call, k: Tensor | None, v: Tensor | None) -> Any:
    """The output and Rapt's lse. The call has flash-attn 2's names for all but the scoring."""
    check_tensor("q", call["q"])
    call.pop("q_start", None)  # No release has aligned a cache's diagonal with its first key.
    _check_both(k=k, v=v)
    if k is not None:
        call["k"], call["v"] = k, v
    arguments = READ_STEP if k is None else APPEND_STEP, call["q"], call
    results = without_gradient(call.values(), route.run, arguments)
    served("flash_attn")
    return results


def step(
    call: Call,
    k: Tensor | None,
    v: Tensor | None,
    *,
    qv: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k_new: Tensor | None,
    rotary_seqlens: Tensor | None,
    descales: Descales,
    attention_chunk: int,
    seqused_q: Tensor | None = None,
) -> Any:
    """`append_and_attend`, with what FlashAttention 3 adds."""
    added = qv, cu_seqlens_q, cu_seqlens_k_new, rotary_seqlens, seqused_q
    if all(x is None for x in added) and attention_chunk == 0 and not is_float8(call["k_cache"]):
        return append_and_attend(call, k, v)

    def run() -> Any:
        lengths, padding, table = _take_cache(call, count_sequences(call["q"], cu_seqlens_q))
        angles = call.pop("rotary_cos"), call.pop("rotary_sin"), call.pop("rotary_interleaved")
        _check_both(k=k, v=v)
        _check_both(rotary_cos=angles[0], rotary_sin=angles[1])
        if angles[0] is not None:
            _check_both(rotary_cos=angles[0], k=k)
        append = None
        if k is not None:
            _check_both(k=k, cache_seqlens=lengths)
            slots, counts = _find_slots(k, cu_seqlens_k_new, lengths, table, call["k"].shape[1])
            keys = k
            if angles[0] is not None:
                check_integers(lengths.shape[0], rotary_seqlens=rotary_seqlens)
                starts = lengths if rotary_seqlens is None else rotary_seqlens
                is_ordered = bool(call.get("causal")) or "window" in call or attention_chunk > 0
                call["q"], q_fits = _rotate(call["q"], cu_seqlens_q, starts, is_ordered, *angles)
                keys, k_fits = _rotate(k, cu_seqlens_k_new, starts, True, *angles)
                slots = torch.where(q_fits & k_fits, slots, _FAULTY)
            write = {"k_cache": call["k"], "v_cache": call["v"], "k": keys, "v": v}
            append = partial(_write, write, slots)
            lengths = lengths + counts
        call["return_lse"] = True
        storage = Storage(cu_seqlens_q, None, seqused_q, lengths, padding, table, is_cache=True)
        return attend(call, storage, qv, descales, attention_chunk, append=append)

    return without_gradient((*call.values(), k, v, qv), run, ())


def _check_both(**pair: object) -> None:
    given = [name for name, value in pair.items() if value is not None]
    for name in pair if given else ():
        if name not in given:
            raise ArgumentError(f"{given[0]} is given without {name}; expected both")


def _take_cache(call: Call, sequences: int) -> tuple[Any, Tensor | None, Tensor | None]:
    """Makes the caches the call's k and v. Returns each sequence's length, padding and pages."""
    for name in "kv":
        check_axes(f"{name}_cache", call[f"{name}_cache"], *PAGED)
        call[name] = call.pop(f"{name}_cache")
    lengths, padding = call.pop("cache_seqlens"), call.pop("cache_leftpad")
    rows, table = call.pop("cache_batch_idx"), call.pop("block_table")
    if lengths is not None and not isinstance(lengths, Tensor):
        common = _scalars.integer("cache_seqlens", lengths)
        lengths = torch.full((sequences,), common, device=call["q"].device)
    check_integers(sequences, cache_seqlens=lengths, cache_leftpad=padding, cache_batch_idx=rows)
    if table is None:
        return lengths, padding, None if rows is None else rows[:, None]
    check_axes("page_table", table, sequences if rows is None else "rows", "pages")
    if rows is not None:
        # Here and below, a stray index would stop a GPU with an assertion. So it is clamped, and
        # leads to a number that Rapt refuses.
        nearest = rows.long().clamp(0, table.shape[0] - 1)
        table = torch.where((nearest == rows)[:, None], table[nearest], -1)
    return lengths, padding, table


def _find_slots(
    k: Tensor, offsets: Tensor | None, filled: Tensor, table: Tensor | None, page_size: int
) -> tuple[Tensor, Tensor | int]:
    """Where each new token goes, and how many each sequence gets."""
    sequences = filled.shape[0]
    check_axes("k", k, *((sequences, *DENSE[1:]) if offsets is None else PACKED))
    check_integers(sequences + 1, cu_seqlens_k_new=offsets)
    table = own_rows(sequences, k.device) if table is None else table
    sequence, index, is_owned = locate(k, offsets)
    place = filled[sequence] + index
    column = (place // page_size).clamp(0, table.shape[1] - 1)
    page, slot = table[sequence, column].long(), place - column * page_size
    fits = (page >= 0) & (slot >= 0) & (slot < page_size)
    slots = torch.where(fits, page * page_size + slot, _FAULTY)
    if offsets is None:
        return slots, k.shape[1]
    counts = offsets.diff()
    is_sound = (counts >= 0).all() & (offsets[0] >= 0) & (offsets[-1] <= k.shape[0])
    return torch.where(is_sound, torch.where(is_owned, slots, _SKIPPED), _FAULTY), counts


def _rotate(
    x: Tensor,
    offsets: Tensor | None,
    starts: Tensor,
    advances: bool,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
) -> tuple[Tensor, Tensor]:
    """The rotated tokens, and whether the tables have all their positions."""
    check_axes("rotary_cos", cos, "positions", "pairs")
    check_axes("rotary_sin", sin, *cos.shape)
    sequence, index, is_owned = locate(x, offsets)
    positions = starts[sequence] + index * int(advances)
    nearest = positions.clamp(0, cos.shape[0] - 1)
    wide = x.bfloat16() if is_float8(x) else x
    with outside_autocast(x):
        rotated = rotate(wide, cos[nearest], sin[nearest], interleaved)
    return rotated, ((nearest == positions) | ~is_owned).all()


def _write(call: Call, slots: Tensor, is_faulty: Tensor) -> None:
    call["slots"] = torch.where(is_faulty, _FAULTY, slots)
    try:
        route.run(WRITE_CACHE, call["k_cache"], call)
    except ArgumentError as error:
        raise ArgumentError(
            f"k and v cannot be appended: {error}. A slot of {_FAULTY} means that cache_seqlens "
            "leads past a sequence's pages or past rotary_cos, or that cu_seqlens_k_new is wrong"
        ) from None
