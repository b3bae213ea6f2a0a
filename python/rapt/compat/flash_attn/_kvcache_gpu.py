"""Where `flash_attn_with_kvcache` reads and appends, worked out on a GPU with no wait for it.

A stray index would stop the GPU with an assertion. So each is held to its range, and a sequence
that had one gets the length -1, which Rapt's kernels report. Nothing is appended then.
"""

import torch
from torch import Tensor

from rapt._errors import ArgumentError, ArgumentTypeError
from rapt.compat._tensors import check_axes
from rapt.compat.flash_attn._kvcache_arguments import Arguments


def _integers(name: str, tensor: Tensor, q: Tensor) -> Tensor:
    if "int" not in str(tensor.dtype):
        raise ArgumentTypeError(f"{name} is {tensor.dtype}; expected an integer type")
    if tensor.device != q.device:
        raise ArgumentError(
            f"{name} is on {tensor.device}, but q is on {q.device}; expected one device"
        )
    return tensor


class Places:
    """The counterpart of `_kvcache_cpu.Places`."""

    def __init__(self, call: Arguments) -> None:
        self._call = call
        self._faults: list[Tensor] = []  # Each marks sequences.
        self.table = self._page_table()
        self._capacity = self.table.shape[1] * call.k_cache.shape[1]
        self._new = 0 if call.k is None else call.k.shape[1]
        if call.cache_seqlens is None:
            self._filled = call.q.new_full((len(call.q),), self._capacity, dtype=torch.int64)
        else:
            self._filled = self._per_sequence("cache_seqlens", call.cache_seqlens)
        self._lengths = self._filled
        if self._new > 0:
            self._faults.append(self._filled < 0)
            self._lengths = self._filled + self._new

    def key_mask(self) -> Tensor:
        padding = self._per_sequence("cache_leftpad", self._call.cache_leftpad)
        self._faults.append((padding < 0) | (padding > self._lengths))
        return self._count(self._capacity) >= padding[:, None]

    def rotary_rows(self, tokens: int, is_ordered: bool) -> Tensor:
        steps = self._count(tokens if is_ordered else min(tokens, 1))
        return self._held("rotary_cos", self._filled[:, None] + steps, len(self._call.rotary_cos))

    def lengths(self) -> Tensor:
        """It comes after all else that may find a fault."""
        for fault in self._faults:
            self._lengths = self._lengths.masked_fill(fault, -1)
        self._faults = []
        return self._lengths

    def slots(self) -> Tensor:
        positions = self._filled[:, None] + self._count(self._new)
        if self._capacity == 0:
            return torch.full_like(positions, -1)
        rows, page_size = self._call.k_cache.shape[:2]
        positions = positions.clamp(0, self._capacity - 1)
        pages = self.table.gather(1, positions // page_size).long()
        is_sound = ((self._lengths >= 0) & (self._lengths <= self._capacity)).all()
        if self._call.block_table is not None:
            is_reached = self._count(self.table.shape[1]) * page_size < self._lengths[:, None]
            is_sound &= ~(is_reached & ((self.table < 0) | (self.table >= rows))).any()
        return torch.where(is_sound, pages * page_size + positions % page_size, -1)

    def _count(self, end: int) -> Tensor:
        return torch.arange(end, device=self._call.q.device)

    def _per_sequence(self, name: str, tensor: Tensor) -> Tensor:
        check_axes(name, tensor, len(self._call.q))
        return _integers(name, tensor, self._call.q).long()

    def _held(self, name: str, indices: Tensor, rows: int) -> Tensor:
        """`indices` is (B, any), and is to index the rows of the array `name`."""
        if rows == 0 and indices.numel() > 0:
            raise ArgumentError(f"{name} has no rows; expected one for each index into it")
        held = indices.clamp(0, max(rows - 1, 0))
        self._faults.append((held != indices).any(1))
        return held

    def _page_table(self) -> Tensor:
        call, batch = self._call, len(self._call.q)
        if call.block_table is None:
            name, table = "k_cache", self._count(len(call.k_cache))[:, None]
        else:
            name, table = "block_table", _integers("block_table", call.block_table, call.q)
        if call.cache_batch_idx is not None:
            rows = self._per_sequence("cache_batch_idx", call.cache_batch_idx)
            return table[self._held(name, rows[:, None], len(table))[:, 0]]
        if len(table) < batch:
            raise ArgumentError(f"k_cache has {len(table)} rows; expected at least q's {batch}")
        return table[:batch]
