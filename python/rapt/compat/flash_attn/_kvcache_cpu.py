"""Where `flash_attn_with_kvcache` reads and appends on the CPU."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rapt._arrays import view
from rapt._errors import ArgumentError, ArgumentTypeError
from rapt.compat._tensors import check_axes
from rapt.compat.flash_attn._kvcache_arguments import Arguments

Integers = NDArray[np.int64]


def _integers(name: str, tensor: Tensor) -> Integers:
    lent = view(name, tensor)
    if tensor.is_cuda:
        raise ArgumentError(f"{name} is on {tensor.device}, but q is on cpu; expected one device")
    if "int" not in lent.dtype:
        raise ArgumentTypeError(f"{name} is {lent.dtype}; expected an integer type")
    return lent.to_numpy().astype(np.int64)


def _per_sequence(name: str, tensor: Tensor, batch: int, most: Any, meaning: str) -> Integers:
    """(B,) integers, each from 0 to its `most`."""
    check_axes(name, tensor, batch)
    numbers = _integers(name, tensor)
    wrong = np.flatnonzero((numbers < 0) | (numbers > most))
    if len(wrong) > 0:
        b = wrong[0]
        limit = np.broadcast_to(most, batch)[b]
        raise ArgumentError(f"{name}[{b}] is {numbers[b]}; expected 0 to {limit}, {meaning}")
    return numbers


def _page_table(call: Arguments) -> Integers:
    """A dense cache is a paged one whose sequences have one page each."""
    batch = len(call.q)
    if call.block_table is None:
        table = np.arange(len(call.k_cache))[:, None]
    else:
        table = _integers("block_table", call.block_table)
    if call.cache_batch_idx is not None:
        rows = _per_sequence(
            "cache_batch_idx", call.cache_batch_idx, batch, len(table) - 1, "the last row"
        )
        return table[rows]
    if len(table) < batch:
        raise ArgumentError(f"k_cache has {len(table)} rows; expected at least q's {batch}")
    return table[:batch]


class Places:
    """Each fault is raised as it is found."""

    def __init__(self, call: Arguments) -> None:
        self._call = call
        self.table = _page_table(call)
        batch, capacity = len(call.q), self.table.shape[1] * call.k_cache.shape[1]
        self._new = new = 0 if call.k is None else call.k.shape[1]
        if call.cache_seqlens is None:
            self._filled = np.full(batch, capacity)
        else:
            room = f"since the capacity is {capacity} and {new} tokens are appended"
            self._filled = _per_sequence(
                "cache_seqlens", call.cache_seqlens, batch, capacity - new, room
            )

    def key_mask(self) -> NDArray[np.bool_]:
        lengths, leftpad = self.lengths(), self._call.cache_leftpad
        padding = _per_sequence("cache_leftpad", leftpad, len(lengths), lengths, "the length")
        return np.arange(lengths.max(initial=0)) >= padding[:, None]

    def rotary_rows(self, tokens: int, is_ordered: bool) -> Tensor:
        positions = self._filled[:, None] + np.arange(tokens) * is_ordered
        if positions.size > 0 and positions.max() >= len(self._call.rotary_cos):
            raise ArgumentError(
                f"rotary_cos has {len(self._call.rotary_cos)} rows; "
                f"expected one for each position up to {positions.max()}"
            )
        return torch.from_numpy(positions)

    def lengths(self) -> Integers:
        lengths: Integers = self._filled + self._new
        return lengths

    def slots(self) -> Integers:
        page_size = self._call.k_cache.shape[1]
        page, offset = np.divmod(self._filled[:, None] + np.arange(self._new), max(page_size, 1))
        slots: Integers = np.take_along_axis(self.table, page, 1) * page_size + offset
        return slots
