"""The arguments of `flash_attn_with_kvcache`, and where they make it read and append."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rapt._arrays import view
from rapt._errors import ArgumentError, ArgumentTypeError
from rapt.compat._tensors import check_axes


class Arguments(NamedTuple):
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    k: Any
    v: Any
    rotary_cos: Any
    rotary_sin: Any
    cache_seqlens: Any
    cache_batch_idx: Any
    cache_leftpad: Any
    block_table: Any
    alibi_slopes: Any
    softmax_scale: float | None
    softcap: float | None
    window: list[int] | None
    causal: bool
    rotary_interleaved: bool


class Places:
    """Works in NumPy on the host, which raises each fault as it is found, or else in PyTorch.

    The host must not wait for a GPU, and a stray index would stop one with an assertion. So there
    each index is held to its range, and a sequence that had a stray one gets the length -1, which
    Rapt's kernels report. Nothing is appended then.
    """

    def __init__(self, call: Arguments, on_host: bool) -> None:
        self._call, self._on_host = call, on_host
        self._batch = call.q.shape[0]
        self._faults: list[Tensor] = []  # Each marks sequences.
        self.table = self._pages()
        self._capacity = capacity = self.table.shape[1] * call.k_cache.shape[1]
        self._new = new = 0 if call.k is None else call.k.shape[1]
        if call.cache_seqlens is None:
            filled = self._count(self._batch) * 0 + capacity
        else:
            filled = self._per_sequence("cache_seqlens", call.cache_seqlens)
        self._filled, self._lengths = filled, filled + new if new else filled
        # A GPU's kernels see for themselves a length that is negative or past the capacity.
        if on_host or new:
            self._refuse(
                (filled < 0) | (filled > capacity - new) if on_host else filled < 0,
                lambda b: (
                    f"cache_seqlens[{b}] is {filled[b]}; expected 0 to {capacity - new}, "
                    f"since the capacity is {capacity} and {new} tokens are appended"
                ),
            )

    def page_table(self) -> Tensor | None:
        """None if sequence b is simply row b of the cache."""
        is_plain = self._call.block_table is None and self._call.cache_batch_idx is None
        return None if is_plain else self._tensor(self.table)

    def key_mask(self) -> Tensor:
        lengths = self._lengths
        pad = self._per_sequence("cache_leftpad", self._call.cache_leftpad)
        self._refuse(
            (pad < 0) | (pad > lengths),
            lambda b: f"cache_leftpad[{b}] is {pad[b]}; expected 0 to {lengths[b]}, the length",
        )
        keys = lengths.max(initial=0) if self._on_host else self._capacity
        return self._tensor(self._count(keys) >= pad[:, None])

    def rotary_rows(self, tokens: int, is_ordered: bool) -> Tensor:
        rows = self._call.rotary_cos.shape[0]
        positions = self._filled[:, None] + self._count(tokens if is_ordered else min(tokens, 1))
        words = "rotary_cos has {} rows; expected one for each position up to {}"
        held = self._held(
            "rotary_cos", positions, rows, lambda _: words.format(rows, positions.max())
        )
        return self._tensor(held)

    def lengths(self) -> Tensor:
        """The lengths after the append. Ask for them after all else that may find a fault."""
        while self._faults:
            self._lengths = self._lengths.masked_fill(self._faults.pop(), -1)
        return self._tensor(self._lengths)

    def slots(self) -> Tensor:
        rows, page_size = self._call.k_cache.shape[:2]
        positions = self._filled[:, None] + self._count(self._new)
        if self._capacity == 0:
            return self._tensor(positions * 0 - 1)
        if self._on_host:
            pages = self.table
            if self._call.block_table is not None:
                pages = pages[self._count(self._batch)[:, None], positions // page_size]
            return self._tensor(pages * page_size + positions % page_size)
        positions = positions.clamp(0, self._capacity - 1)
        pages = self.table.gather(1, positions // page_size).long()
        is_sound = ((self._lengths >= 0) & (self._lengths <= self._capacity)).all()
        if self._call.block_table is not None:
            is_reached = self._count(self.table.shape[1]) * page_size < self._lengths[:, None]
            is_sound &= ~(is_reached & ((self.table < 0) | (self.table >= rows))).any()
        return torch.where(is_sound, pages * page_size + positions % page_size, -1)

    def _pages(self) -> Any:
        """A dense cache is a paged one whose sequences have one page each."""
        call = self._call
        if call.block_table is None:
            name, table = "k_cache", self._count(call.k_cache.shape[0])[:, None]
        else:
            name, table = "block_table", self._integers("block_table", call.block_table)
        rows = len(table)
        if call.cache_batch_idx is not None:
            chosen = self._per_sequence("cache_batch_idx", call.cache_batch_idx)
            words = "cache_batch_idx[{}] is {}; expected 0 to {}, the last row"
            held = self._held(
                name, chosen[:, None], rows, lambda b: words.format(b, chosen[b], rows - 1)
            )
            return table[held[:, 0]]
        if rows < self._batch:
            raise ArgumentError(f"k_cache has {rows} rows; expected at least q's {self._batch}")
        return table[: self._batch]

    def _tensor(self, array: Any) -> Tensor:
        """A call on tensors reads another library's array more slowly."""
        return torch.from_numpy(array) if self._on_host else array

    def _count(self, end: int) -> Any:
        return np.arange(end) if self._on_host else torch.arange(end, device=self._call.q.device)

    def _integers(self, name: str, tensor: Tensor) -> Any:
        if "int" not in str(tensor.dtype):
            raise ArgumentTypeError(f"{name} is {tensor.dtype}; expected an integer type")
        if tensor.device != (device := self._call.q.device):
            raise ArgumentError(
                f"{name} is on {tensor.device}, but q is on {device}; expected one device"
            )
        return view(name, tensor).to_numpy().astype(np.int64) if self._on_host else tensor

    def _per_sequence(self, name: str, tensor: Tensor) -> Any:
        check_axes(name, tensor, self._batch)
        numbers = self._integers(name, tensor)
        return numbers if self._on_host else numbers.long()

    def _refuse(self, is_wrong: Any, complaint: Callable[[int], str]) -> None:
        """`is_wrong` marks sequences, and `complaint` describes the fault of one."""
        if not self._on_host:
            self._faults.append(is_wrong)
        elif True in (marks := is_wrong.tolist()):
            raise ArgumentError(complaint(marks.index(True)))

    def _held(self, name: str, indices: Any, rows: int, complaint: Callable[[int], str]) -> Any:
        """`indices` is (B, any), and is to index the rows of the array `name`."""
        if rows == 0 and 0 not in indices.shape:
            raise ArgumentError(f"{name} has no rows; expected one for each index into it")
        held = indices.clip(0, max(rows - 1, 0))
        self._refuse((held != indices).any(1), complaint)
        return held
