"""xFormers' biases. Each says which keys a query sees, in terms that Rapt's kernels take.

A class joins a band about the diagonal to a way of storing sequences. None is ever materialised
for a call.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from rapt import _scalars
from rapt._calls import Call
from rapt._errors import ArgumentError
from rapt.compat._tensors import check_axes
from rapt.compat.xformers.ops.fmha._lengths import (
    Device,
    _GappySeqInfo,
    _PaddedSeqLenInfo,
    _SeqLenInfo,
    moved,
)

__all__ = [
    "VARLEN_BIASES",
    "AttentionBias",
    "BlockDiagonalCausalFromBottomRightMask",
    "BlockDiagonalCausalLocalAttentionFromBottomRightMask",
    "BlockDiagonalCausalLocalAttentionMask",
    "BlockDiagonalCausalLocalAttentionPaddedKeysMask",
    "BlockDiagonalCausalMask",
    "BlockDiagonalCausalWithOffsetGappyKeysMask",
    "BlockDiagonalCausalWithOffsetPaddedKeysMask",
    "BlockDiagonalGappyKeysMask",
    "BlockDiagonalLocalAttentionFromBottomRightGappyKeysMask",
    "BlockDiagonalLocalAttentionPaddedKeysMask",
    "BlockDiagonalMask",
    "BlockDiagonalPaddedKeysMask",
    "LocalAttentionFromBottomRightMask",
    "LowerTriangularFromBottomRightLocalAttentionMask",
    "LowerTriangularFromBottomRightMask",
    "LowerTriangularMask",
    "LowerTriangularMaskWithTensorBias",
    "PagedBlockDiagonalCausalLocalPaddedKeysMask",
    "PagedBlockDiagonalCausalWithOffsetGappyKeysMask",
    "PagedBlockDiagonalCausalWithOffsetPaddedKeysMask",
    "PagedBlockDiagonalGappyKeysMask",
    "PagedBlockDiagonalPaddedKeysMask",
]

Lengths = Sequence[int]
Bias = TypeVar("Bias", bound="AttentionBias")
Blocks = TypeVar("Blocks", bound="_Blocks")
Paged = TypeVar("Paged", bound="_Paged")


class AttentionBias:
    def _options(self) -> Call:
        """Rapt's options for one sequence."""
        return {}

    def to(self: Bias, device: Device) -> Bias:
        return self

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu"
    ) -> Tensor:
        """The tensor that has the same effect when it is added to the scores."""
        options, (queries, keys) = self._options(), shape[-2:]
        positions = torch.arange(queries, device=device) + options.get("q_start", keys - queries)
        ahead = torch.arange(keys, device=device) - positions[:, None]
        left, right = options.get("window", (queries + keys, queries + keys))
        is_hidden = (ahead < -left) | (ahead > (0 if options.get("causal") else right))
        mask = torch.zeros(shape, dtype=dtype, device=device).masked_fill_(is_hidden, -torch.inf)
        return mask + options["bias"] if "bias" in options else mask


# The bands. They align the last query with the last key, unless they say otherwise.


class _Causal(AttentionBias):
    def _options(self) -> Call:
        return {"causal": True}


class _CausalFromTopLeft(AttentionBias):
    def _options(self) -> Call:
        return {"causal": True, "q_start": 0}


@dataclass(eq=False)
class _Recent(AttentionBias):
    """A query sees so many keys, which end with its own."""

    _window_size: int = 0

    def __post_init__(self) -> None:
        _scalars.at_least(1, "window_size", self._window_size)

    def _options(self) -> Call:
        return {**super()._options(), "causal": True, "window": (self._window_size - 1, 0)}


@dataclass(eq=False)
class _Local(AttentionBias):
    """A query sees its own key, and so many to each side."""

    window_left: int
    window_right: int

    def __post_init__(self) -> None:
        _scalars.at_least(0, "window_left", self.window_left)
        _scalars.at_least(0, "window_right", self.window_right)

    def _options(self) -> Call:
        return {"window": (self.window_left, self.window_right)}


# A dense batch.


class LowerTriangularMask(_CausalFromTopLeft):
    def __init__(self, device: Device = None) -> None:
        pass

    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def _options(self) -> Call:
        return {**super()._options(), "bias": self._bias}

    def to(self, device: Device) -> "LowerTriangularMaskWithTensorBias":
        return type(self)(self._bias.to(device))


class LowerTriangularFromBottomRightMask(_Causal):
    def make_local_attention(
        self, window_size: int
    ) -> "LowerTriangularFromBottomRightLocalAttentionMask":
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


@dataclass(eq=False)
class LowerTriangularFromBottomRightLocalAttentionMask(_Recent, LowerTriangularFromBottomRightMask):
    pass


@dataclass(eq=False)
class LocalAttentionFromBottomRightMask(_Local):
    pass


# Sequences that share a batch of one.


@dataclass(eq=False)
class _Blocks(AttentionBias):
    q_seqinfo: _SeqLenInfo
    k_seqinfo: Any

    def to(self: Blocks, device: Device) -> Blocks:
        queries = self.q_seqinfo.to(device)
        keys = queries if self.k_seqinfo is self.q_seqinfo else self.k_seqinfo.to(device)
        return replace(self, q_seqinfo=queries, k_seqinfo=keys)

    def _columns(self, keys: int) -> tuple[int, list[Tensor]]:
        """How many keys are stored, and which of them each sequence has."""
        _check_count("keys", keys, self.k_seqinfo)
        return keys, [torch.arange(*interval) for interval in self.k_seqinfo.intervals()]

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu"
    ) -> Tensor:
        _check_count("queries", shape[-2], self.q_seqinfo)
        keys, columns = self._columns(shape[-1])
        mask = torch.full((shape[-2], keys), -torch.inf, dtype=dtype, device=device)
        for (first, end), own in zip(self.q_seqinfo.intervals(), columns, strict=True):
            block = AttentionBias.materialize(self, (end - first, len(own)), dtype, device)
            mask[first:end, own.to(mask.device)] = block
        return mask.expand(*shape[:-1], keys)


def _check_count(what: str, count: int, info: _SeqLenInfo) -> None:
    if count != info.seqstart_py[-1]:
        raise ArgumentError(f"shape has {count} {what}; expected {info.seqstart_py[-1]}")


def _queries(q_seqlen: Lengths, kv_seqlen: Lengths, device: Device) -> _SeqLenInfo:
    if len(q_seqlen) != len(kv_seqlen):
        raise ArgumentError(
            f"kv_seqlen has {len(kv_seqlen)} lengths; expected the {len(q_seqlen)} of q_seqlen"
        )
    return _SeqLenInfo.from_seqlens(q_seqlen, device=device)


def _lengths_of(tensors: Iterable[Tensor]) -> list[int]:
    return [x.shape[1] for x in tensors for _ in range(x.shape[0])]


def _joined(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([x.flatten(0, 1) for x in tensors]).unsqueeze(0)


@dataclass(eq=False)
class BlockDiagonalMask(_Blocks):
    """Sequences that lie end to end, each of which attends to its own keys."""

    _batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Lengths, kv_seqlen: Lengths | None = None, *, device: Device = None
    ) -> "BlockDiagonalMask":
        if kv_seqlen is None or list(kv_seqlen) == list(q_seqlen):
            both = _SeqLenInfo.from_seqlens(q_seqlen, device=device)
            return cls(both, both)
        keys = _SeqLenInfo.from_seqlens(kv_seqlen, device=device)
        return cls(_queries(q_seqlen, kv_seqlen, device), keys)

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple["BlockDiagonalMask", Tensor]:
        """Lays batches of (B, L, ...) end to end, as (1, tokens, ...)."""
        joined = _joined(tensors)
        bias = cls.from_seqlens(_lengths_of(tensors), device=joined.device)
        bias._batch_sizes = [x.shape[0] for x in tensors]
        return bias, joined

    @classmethod
    def from_tensor_lists_qkv(
        cls,
        tensors_q: Sequence[Tensor],
        tensors_k: Sequence[Tensor],
        tensors_v: Sequence[Tensor] | None = None,
    ) -> tuple["BlockDiagonalMask", Tensor, Tensor, Tensor | None]:
        q, k, lengths = _joined(tensors_q), _joined(tensors_k), _lengths_of(tensors_k)
        if tensors_v is not None and _lengths_of(tensors_v) != lengths:
            raise ArgumentError("tensors_v has other sequences than tensors_k; expected the same")
        bias = cls.from_seqlens(_lengths_of(tensors_q), lengths, device=q.device)
        bias._batch_sizes = [x.shape[0] for x in tensors_q]
        return bias, q, k, None if tensors_v is None else _joined(tensors_v)

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        parts: list[Tensor] = self.k_seqinfo.split(tensor, self._batch_sizes)
        return parts

    def split(self, tensor: Tensor) -> list[Tensor]:
        """Undoes `from_tensor_list`."""
        if self.q_seqinfo.seqstart_py != self.k_seqinfo.seqstart_py:
            raise ArgumentError(
                "queries and keys have different lengths; expected split_queries or split_kv"
            )
        return self.split_queries(tensor)

    def make_causal(self) -> "BlockDiagonalCausalMask":
        return BlockDiagonalCausalMask(*self._fields())

    def make_causal_from_bottomright(self) -> "BlockDiagonalCausalFromBottomRightMask":
        return BlockDiagonalCausalFromBottomRightMask(*self._fields())

    def make_local_attention(self, window_size: int) -> "BlockDiagonalCausalLocalAttentionMask":
        return BlockDiagonalCausalLocalAttentionMask(*self._fields(), window_size)

    def make_local_attention_from_bottomright(
        self, window_size: int
    ) -> "BlockDiagonalCausalLocalAttentionFromBottomRightMask":
        return BlockDiagonalCausalLocalAttentionFromBottomRightMask(*self._fields(), window_size)

    def _fields(self) -> tuple[_SeqLenInfo, _SeqLenInfo, Sequence[int] | None]:
        return self.q_seqinfo, self.k_seqinfo, self._batch_sizes


@dataclass(eq=False)
class BlockDiagonalCausalMask(_CausalFromTopLeft, BlockDiagonalMask):
    pass


@dataclass(eq=False)
class BlockDiagonalCausalFromBottomRightMask(_Causal, BlockDiagonalMask):
    pass


@dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionMask(_Recent, BlockDiagonalCausalMask):
    pass


@dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(
    _Recent, BlockDiagonalCausalFromBottomRightMask
):
    pass


# Keys in a cache.


class _Pages(NamedTuple):
    """The keys as a cache of Rapt's. Without a table, page b holds sequence b."""

    size: int
    table: Tensor | None
    lengths: Tensor


class _CachedBlocks(_Blocks):
    def _pages(self, device: Device) -> _Pages:
        raise NotImplementedError


def _padded(
    q_seqlen: Lengths, padding: int, kv_seqlen: Lengths, device: Device = None
) -> tuple[_SeqLenInfo, _PaddedSeqLenInfo]:
    keys = _PaddedSeqLenInfo.from_seqlens_padded(kv_seqlen, padding, device=device)
    return _queries(q_seqlen, kv_seqlen, device), keys


def _gappy(
    q_seqlen: Lengths, starts: Lengths, kv_seqlen: Lengths, paged: bool, device: Device
) -> tuple[_SeqLenInfo, _GappySeqInfo]:
    keys = _GappySeqInfo.from_seqlens_gappy(starts, kv_seqlen, paged, device=device)
    return _queries(q_seqlen, kv_seqlen, device), keys


def _slots(keys: _GappySeqInfo) -> Tensor:
    """(B, longest). A gappy sequence may start anywhere, so each of its keys is a page."""
    return keys.seqstart[:-1, None] + torch.arange(keys.max_seqlen, device=keys.seqstart.device)


@dataclass(eq=False)
class BlockDiagonalPaddedKeysMask(_CachedBlocks):
    """Each sequence has `kv_padding` slots for its keys, and uses the first `kv_seqlen`."""

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Lengths,
        kv_padding: int,
        kv_seqlen: Lengths,
        causal_diagonal: object = None,
        *,
        device: Device = None,
    ) -> "BlockDiagonalPaddedKeysMask":
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen, device))

    def _pages(self, device: Device) -> _Pages:
        return _Pages(self.k_seqinfo.padding, None, moved(self.k_seqinfo.seqlen, device))

    def make_local_attention(
        self, window_left: int, window_right: int
    ) -> "BlockDiagonalLocalAttentionPaddedKeysMask":
        return BlockDiagonalLocalAttentionPaddedKeysMask(
            self.q_seqinfo, self.k_seqinfo, window_left, window_right
        )

    def make_paged(self, block_tables: Tensor, page_size: int, paged_type: type[Paged]) -> Paged:
        keys = replace(self.k_seqinfo, padding=_capacity(block_tables, page_size))
        return paged_type(self.q_seqinfo, keys, block_tables, page_size)


@dataclass(eq=False)
class BlockDiagonalCausalWithOffsetPaddedKeysMask(_Causal, BlockDiagonalPaddedKeysMask):
    causal_diagonal: object = None  # xFormers does not read it either.


@dataclass(eq=False)
class BlockDiagonalLocalAttentionPaddedKeysMask(_Local, BlockDiagonalPaddedKeysMask):
    @classmethod
    def from_seqlens_local(
        cls,
        q_seqlen: Lengths,
        kv_padding: int,
        kv_seqlen: Lengths,
        window_left: int,
        window_right: int,
    ) -> "BlockDiagonalLocalAttentionPaddedKeysMask":
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen), window_left, window_right)


@dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionPaddedKeysMask(_Recent, BlockDiagonalPaddedKeysMask):
    @classmethod
    def from_seqlens_local(
        cls, q_seqlen: Lengths, kv_padding: int, kv_seqlen: Lengths, window_size: int
    ) -> "BlockDiagonalCausalLocalAttentionPaddedKeysMask":
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen), window_size)


@dataclass(eq=False)
class BlockDiagonalGappyKeysMask(_CachedBlocks):
    """Each sequence has `kv_seqlen` keys, from its entry of `kv_seqstarts`."""

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Lengths, kv_seqstarts: Lengths, kv_seqlen: Lengths, *, device: Device = None
    ) -> "BlockDiagonalGappyKeysMask":
        return cls(*_gappy(q_seqlen, kv_seqstarts, kv_seqlen, False, device))

    def _pages(self, device: Device) -> _Pages:
        keys = self.k_seqinfo.to(device)
        return _Pages(1, _slots(keys), keys.seqlen)

    def make_paged(
        self, block_tables: Tensor, page_size: int, notional_padding: int, paged_type: type[Paged]
    ) -> Paged:
        """Sequence b's pages hold the keys from `b * notional_padding` on."""
        keys = self.k_seqinfo
        # The host's lists and the tensors are converted apart, since either may be the newer.
        own = [start - b * notional_padding for b, start in enumerate(keys.seqstart_py[:-1])]
        ends = [start + length for start, length in zip(own, keys.seqlen_py, strict=True)]
        rows = torch.arange(len(own) + 1, dtype=keys.seqstart.dtype, device=keys.seqstart.device)
        starts = keys.seqstart - rows * notional_padding
        paged = replace(keys, seqstart=starts, seqlen=starts[:-1] + keys.seqlen)
        paged.seqstart_py, paged.seqlen_py = [*own, -1], ends
        return paged_type(self.q_seqinfo, paged, block_tables, page_size)


@dataclass(eq=False)
class BlockDiagonalCausalWithOffsetGappyKeysMask(_Causal, BlockDiagonalGappyKeysMask):
    pass


@dataclass(eq=False)
class BlockDiagonalLocalAttentionFromBottomRightGappyKeysMask(_Local, BlockDiagonalGappyKeysMask):
    @classmethod
    def from_seqlens_local_gappy(
        cls,
        q_seqlen: Lengths,
        kv_seqstarts: Lengths,
        kv_seqlen: Lengths,
        window_left: int,
        window_right: int,
        device: Device,
    ) -> "BlockDiagonalLocalAttentionFromBottomRightGappyKeysMask":
        infos = _gappy(q_seqlen, kv_seqstarts, kv_seqlen, False, device)
        return cls(*infos, window_left, window_right)


def _capacity(block_tables: Tensor, page_size: int) -> int:
    check_axes("block_tables", block_tables, "batch", "pages")
    return block_tables.shape[1] * _scalars.at_least(1, "page_size", page_size)


@dataclass(eq=False)
class _Paged(_CachedBlocks):
    block_tables: Tensor
    page_size: int

    def _table(self, device: Device) -> Tensor:
        check_axes("block_tables", self.block_tables, self.k_seqinfo.seqlen.shape[0], "pages")
        return moved(self.block_tables, device)

    def to(self: Paged, device: Device) -> Paged:
        return replace(_Blocks.to(self, device), block_tables=moved(self.block_tables, device))

    def _columns(self, keys: int) -> tuple[int, list[Tensor]]:
        """As in xFormers, the columns are the slots up to the table's highest page."""
        size, table, lengths = self._pages("cpu")
        assert table is not None
        slots = (table[..., None] * size + torch.arange(size, device="cpu")).flatten(1)
        stored = (int(self.block_tables.max()) + 1) * self.page_size
        return stored, [row[:length] for row, length in zip(slots, lengths, strict=True)]


@dataclass(eq=False)
class PagedBlockDiagonalPaddedKeysMask(_Paged):
    """Each sequence has the first `kv_seqlen` slots of the pages in its row of `block_tables`."""

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Lengths,
        kv_seqlen: Lengths,
        block_tables: Tensor,
        page_size: int,
        *,
        device: Device = None,
    ) -> "PagedBlockDiagonalPaddedKeysMask":
        infos = _padded(q_seqlen, _capacity(block_tables, page_size), kv_seqlen, device)
        return cls(*infos, block_tables, page_size)

    def _pages(self, device: Device) -> _Pages:
        lengths = moved(self.k_seqinfo.seqlen, device)
        return _Pages(self.page_size, self._table(device), lengths)


@dataclass(eq=False)
class PagedBlockDiagonalCausalWithOffsetPaddedKeysMask(_Causal, PagedBlockDiagonalPaddedKeysMask):
    pass


@dataclass(eq=False)
class PagedBlockDiagonalCausalLocalPaddedKeysMask(_Recent, PagedBlockDiagonalPaddedKeysMask):
    @classmethod
    def from_seqlens_local(
        cls,
        q_seqlen: Lengths,
        kv_seqlen: Lengths,
        block_tables: Tensor,
        page_size: int,
        window_size: int,
        *,
        device: Device = None,
    ) -> "PagedBlockDiagonalCausalLocalPaddedKeysMask":
        infos = _padded(q_seqlen, _capacity(block_tables, page_size), kv_seqlen, device)
        return cls(*infos, block_tables, page_size, window_size)


@dataclass(eq=False)
class PagedBlockDiagonalGappyKeysMask(_Paged):
    """The same, from the slot that `kv_seqstarts` gives within each sequence's own pages."""

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Lengths,
        kv_seqstarts: Lengths,
        kv_seqlen: Lengths,
        block_tables: Tensor,
        page_size: int,
        *,
        device: Device = None,
    ) -> "PagedBlockDiagonalGappyKeysMask":
        home = block_tables.device if device is None else device
        return cls(*_gappy(q_seqlen, kv_seqstarts, kv_seqlen, True, home), block_tables, page_size)

    def _pages(self, device: Device) -> _Pages:
        keys, size = self.k_seqinfo.to(device), self.page_size
        own = _slots(keys)
        # A slot outside the table becomes -1, which is refused if a length reaches it.
        exists = (own >= 0) & (own < _capacity(self.block_tables, size))
        pages = self._table(device).gather(1, own.where(exists, 0) // size)
        slots = (pages.long() * size + own % size).where(exists, -1)
        return _Pages(1, slots, keys.seqlen - keys.seqstart[:-1])


@dataclass(eq=False)
class PagedBlockDiagonalCausalWithOffsetGappyKeysMask(_Causal, PagedBlockDiagonalGappyKeysMask):
    pass


VARLEN_BIASES = (
    BlockDiagonalMask,
    BlockDiagonalGappyKeysMask,
    BlockDiagonalPaddedKeysMask,
    PagedBlockDiagonalPaddedKeysMask,
    PagedBlockDiagonalGappyKeysMask,
)
