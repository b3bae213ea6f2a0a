"""One pass of a model over the tokens that a PagedCache has reserved."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from rapt import _scalars
from rapt._arrays import is_array
from rapt._errors import ArgumentError
from rapt._paged.storage import Storage
from rapt._typing import AnyArray, ArrayT, Layout, Options

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass
class Lease:
    """Tells a step why it has ended. Holding the step itself would make a cycle, and so keep a
    dropped cache's memory until the next collection."""

    ended_by: str = ""


@dataclass
class Entry:
    """One sequence of a cache."""

    pages: list[int] = field(default_factory=list)
    length: int = 0
    written: int = 0  # How many of its tokens every layer has.
    lease: Lease = field(default_factory=Lease)  # That of its latest step.

    def end_step(self, reason: str) -> None:
        self.lease.ended_by = self.lease.ended_by or reason


class CacheStep:
    """Room for some new tokens, which each layer then writes and attends from.

    `PagedCache.reserve` makes one. Its tokens lie sequence after sequence, in the order in which
    they were reserved. It serves until one of its sequences is reserved again, truncated or freed.
    """

    __module__ = "rapt"

    def __init__(
        self, storage: Storage, entries: list[Entry], counts: list[int], pages: list[list[int]]
    ) -> None:
        """Changes no entry. `pages` has those that each will hold once it has grown."""
        self._storage = storage
        self._entries = entries
        self._lease = Lease()
        self._unwritten = set(range(storage.geometry.layers))

        self._table = np.full((len(pages), max(map(len, pages), default=0)), -1, np.int64)
        for row, own in zip(self._table, pages, strict=True):
            row[: len(own)] = own
        new = np.array(counts, np.int64)
        self._lengths = np.array([entry.length for entry in entries], np.int64) + new
        self._offsets = np.cumsum([0, *counts])
        # The shape of the tokens as a batch, if they make one.
        self._batch = (len(counts), counts[0]) if len(set(counts)) == 1 else None

        owners = np.repeat(np.arange(len(counts)), new)
        self._positions = np.arange(len(owners)) + (self._lengths - self._offsets[1:])[owners]
        page, offset = np.divmod(self._positions, storage.geometry.page_size)
        self._slots = self._table[owners, page] * storage.geometry.page_size + offset

        arrays = self._table, self._lengths, self._offsets, self._slots
        self._table, self._lengths, self._call_offsets, self._slots = map(storage.for_calls, arrays)

    @property
    def positions(self) -> Any:
        """(tokens,) int64: each new token's position in its sequence."""
        return self._storage.in_kind(self._positions.copy())

    @property
    def offsets(self) -> Any:
        """(sequences + 1,) int64: sequence b owns the tokens from offsets[b] to offsets[b + 1]."""
        return self._storage.in_kind(self._offsets.copy())

    def write(self, layer: int, k: ArrayT, v: ArrayT, *, layout: Layout = "bshd") -> None:
        """Store a layer's keys and values for the new tokens, once.

        Args:
            layer: From 0.
            k: (tokens, Hk, D), in any float type. If every sequence has L new tokens, it may also
                be (sequences, L, Hk, D).
            v: The same, with Dv channels. With `value_in_key`, it is k[..., :Dv].
            layout: "bhsd" puts heads before tokens.
        """
        layer = self._layer(layer)
        if layer not in self._unwritten:
            raise ArgumentError(
                f"layer {layer} has been written in this step; expected each layer once. "
                "To replace tokens, truncate their sequence and reserve again."
            )
        self._storage.write(layer, k, v, self._slots.reshape(self._tokens("k", k, layout)), layout)
        self._unwritten.remove(layer)
        if not self._unwritten:
            for entry in self._entries:
                entry.written = entry.length

    @overload
    def attend(
        self,
        layer: int,
        q: ArrayT,
        *,
        new_token_mask: AnyArray | None = None,
        return_lse: Literal[False] = False,
        **options: Unpack[Options],
    ) -> ArrayT: ...
    @overload
    def attend(
        self,
        layer: int,
        q: ArrayT,
        *,
        new_token_mask: AnyArray | None = None,
        return_lse: Literal[True],
        **options: Unpack[Options],
    ) -> tuple[ArrayT, ArrayT]: ...
    def attend(self, layer: int, q: ArrayT, **options: Any) -> Any:
        """Attention from the new tokens over all the tokens of their sequences, in one layer.

        Args:
            layer: One that has been written in this step.
            q: (tokens, H, D), or (sequences, L, H, D), as k may be in `write`.
            **options: Those of `rapt.attention`, and `new_token_mask`. A decoder needs
                `causal=True`. Their b numbers the step's sequences from 0.

        Returns:
            What `rapt.attention_cached` does.
        """
        layer = self._layer(layer)
        if layer in self._unwritten:
            raise ArgumentError(
                f"layer {layer} has not been written in this step; expected write before attend"
            )
        is_packed = len(self._tokens("q", q, options.get("layout", "bshd"))) == 1
        offsets = self._call_offsets if is_packed else None
        return self._storage.attend(
            layer, q, self._lengths, page_table=self._table, cu_seqlens_q=offsets, **options
        )

    def _layer(self, layer: object) -> int:
        if self._lease.ended_by:
            raise ArgumentError(
                f"this step is stale, since {self._lease.ended_by}; expected a new one from reserve"
            )
        number, layers = _scalars.integer("layer", layer), self._storage.geometry.layers
        if not 0 <= number < layers:
            raise ArgumentError(f"layer is {number}; expected 0 to {layers - 1}")
        return number

    def _tokens(self, name: str, array: Any, layout: object) -> tuple[int, ...]:
        """The array's shape without its heads and channels, which must be that of the step."""
        if not is_array(array):
            raise _scalars.wrong_type(name, array, "an array")
        shape = tuple(array.shape)
        heads_first = _scalars.layout("layout", layout) == "bhsd"
        tokens = shape[:-3] + shape[-2:-1] if heads_first else shape[:-2]
        if len(shape) < 3 or tokens not in (self._slots.shape, self._batch):
            raise ArgumentError(
                f"{name} has shape {shape} in layout {layout!r}; expected the step's "
                f"{len(self._slots)} tokens, on one axis"
                + (f" or as a batch of {self._batch}" if self._batch else "")
            )
        return tokens
