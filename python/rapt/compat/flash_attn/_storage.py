"""Where flash-attn's sequences lie, in terms of Rapt's packed and cached calls.

Offsets alone can say that only some tokens are in use. Each sequence is cut into three parts: the
queries and keys in use; the spare queries, with no keys; and the keys up to the next sequence's
first in use, with no queries. Spare tokens then take no work, and get zeros in both passes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rapt._arrays import has_values
from rapt._arrays.torch import internals
from rapt._calls import Call
from rapt._errors import ArgumentError, ArgumentTypeError
from rapt.compat._tensors import check_axes
from rapt.compat.flash_attn._translate import DENSE, PACKED

PARTS = 3
PAGED = ("rows or pages", "slots", "heads", "channels")


class Storage(NamedTuple):
    """flash-attn's arguments. A side without offsets is a batch."""

    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    seqused_q: Tensor | None = None
    seqused_k: Tensor | None = None  # It counts the left padding too.
    leftpad_k: Tensor | None = None
    page_table: Tensor | None = None
    is_cache: bool = False  # Pages are a cache in any case.


def count_sequences(q: Tensor, cu_seqlens_q: Tensor | None) -> int:
    check_axes("q", q, *(DENSE if cu_seqlens_q is None else PACKED))
    if cu_seqlens_q is None:
        return q.shape[0]
    check_axes("cu_seqlens_q", cu_seqlens_q, "batch + 1")
    return cu_seqlens_q.shape[0] - 1


def check_integers(size: int, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            check_axes(name, tensor, size)
            if tensor.is_floating_point():
                raise ArgumentTypeError(f"{name} has type {tensor.dtype}; expected integers")


def is_readable(tensor: Tensor) -> bool:
    """Whether the host can have its values without waiting for a GPU or breaking a graph."""
    return tensor.is_cpu and not internals.is_intercepted() and has_values(tensor)


def as_packed(call: Call, storage: Storage) -> tuple[str, ...]:
    """Makes this a call of ATTEND or DIFFERENTIATE, and returns the axes that its q then has."""
    queries, keys, used_q, used_k, padding, *_ = storage
    is_whole = used_q is None and used_k is None and padding is None
    if is_whole and queries is None and keys is None:
        return DENSE
    if is_whole and queries is not None and keys is not None:
        call["_offsets"] = queries, keys
        return PACKED

    sequences = count_sequences(call["q"], queries)
    check_integers(sequences + 1, cu_seqlens_k=keys)
    check_integers(sequences, seqused_q=used_q, seqused_k=used_k, leftpad_k=padding)
    if queries is None:
        queries = _flatten(call, "q", sequences)
    if keys is None:
        check_axes("v", call["v"], sequences, *DENSE[1:])
        keys, call["v"] = _flatten(call, "k", sequences), call["v"].flatten(0, 1)
    if not is_whole and sequences > 0:
        ends = _advance("seqused_k", keys[:-1], used_k, keys[1:])
        starts = keys[:-1] if padding is None else _advance("leftpad_k", keys[:-1], padding, ends)
        queries, keys = _cut_queries(queries, used_q), _interleave(starts, ends, ends)
        if getattr(call.get("alibi"), "ndim", 0) == 2:
            call["alibi"] = _for_each_part(call["alibi"])
    call["_offsets"] = queries, keys
    return PACKED


def as_cached(call: Call, storage: Storage) -> tuple[tuple[str, ...], Tensor | None]:
    """Makes this a call of ATTEND_CACHED. Returns its q's axes, and its sequences' left padding."""
    queries, keys, used_q, lengths, padding, table, _ = storage
    sequences = count_sequences(call["q"], queries)
    check_integers(sequences + 1, cu_seqlens_k=keys)
    check_integers(sequences, seqused_q=used_q, seqused_k=lengths, leftpad_k=padding)
    for name in "kv":
        check_axes(name, call[name], *PAGED)
        call[f"{name}_cache"] = call.pop(name)
    capacity, device = call["k_cache"].shape[1], call["q"].device
    if table is not None:
        check_axes("page_table", table, sequences, "pages")
        capacity *= table.shape[1]
    if lengths is None:
        lengths = torch.full((sequences,), capacity, device=device) if keys is None else keys.diff()
    if padding is not None:
        _check_counts("leftpad_k", padding, lengths)
        lengths = torch.where((padding >= 0) & (padding <= lengths), lengths, lengths.clamp(max=-1))

    if used_q is not None and sequences > 0:
        queries = _cut_queries(
            _flatten(call, "q", sequences) if queries is None else queries, used_q
        )
        none = torch.zeros_like(lengths)
        lengths = _interleave(lengths, none, none)[:-1]
        table = _for_each_part(own_rows(sequences, device) if table is None else table)
        padding = None if padding is None else _for_each_part(padding)
    call["kv_lengths"], call["page_table"], call["cu_seqlens_q"] = lengths, table, queries
    if padding is not None:
        call["key_mask"] = torch.arange(capacity, device=device) >= padding[:, None]
    return DENSE if queries is None else PACKED, padding


def own_rows(sequences: int, device: torch.device) -> Tensor:
    """The page table of a cache that has no pages."""
    return torch.arange(sequences, device=device)[:, None]


def _flatten(call: Call, name: str, sequences: int) -> Tensor:
    """Lays a batch end to end, and returns its offsets."""
    batch: Tensor = call[name]
    check_axes(name, batch, sequences, *DENSE[1:])
    call[name] = batch.flatten(0, 1)
    return torch.arange(sequences + 1, device=batch.device) * batch.shape[1]


def _advance(name: str, starts: Tensor, counts: Tensor | None, ends: Tensor) -> Tensor:
    """Where the host cannot read a wrong count, Rapt finds offsets that are out of order."""
    if counts is None:
        return ends
    _check_counts(name, counts, ends - starts)
    return starts + counts


def _check_counts(name: str, counts: Tensor, rooms: Tensor) -> None:
    if is_readable(counts):
        for b, (count, room) in enumerate(zip(counts.tolist(), rooms.tolist(), strict=True)):
            if room >= 0 and not 0 <= count <= room:
                raise ArgumentError(f"{name}[{b}] is {count}; expected 0 to the sequence's {room}")


def _cut_queries(offsets: Tensor, used: Tensor | None) -> Tensor:
    starts, ends = offsets[:-1], offsets[1:]
    return _interleave(starts, _advance("seqused_q", starts, used, ends), ends)


def _interleave(*parts: Tensor) -> Tensor:
    return torch.stack(parts, 1).flatten()


def _for_each_part(tensor: Tensor) -> Tensor:
    """The last sequence has no third part."""
    return tensor.repeat_interleave(PARTS, 0)[:-1]
