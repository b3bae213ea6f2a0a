"""One pass of a model over the tokens that a PagedCache has reserved."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from rapt import _native, _scalars
from rapt._arrays import is_array
from rapt._errors import ArgumentError
from rapt._paged import pickles
from rapt._typing import AnyArray, ArrayT, Layout, Options

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from rapt._paged.cache import PagedCache

# Pickles without a version name these two.
Entry = Lease = pickles.Record

# The live steps, by the number that a compiled graph holds in place of one. A WeakValueDictionary
# would run Python code as each step dies, and a Ctrl-C that came then would be lost.
BY_TICKET: dict[int, Callable[[], Any]] = {}


def _token_axes(step: _native.Step, name: str, array: Any, layout: object) -> list[int]:
    """The array's shape without its heads and channels, which must be that of the step."""
    if not is_array(array):
        raise _scalars.wrong_type(name, array, "an array")
    return step.token_axes(name, tuple(array.shape), _scalars.layout("layout", layout) == "bhsd")


class CacheStep:
    """Room for some new tokens, which each layer then writes and attends from.

    `PagedCache.reserve` makes one. Its tokens lie sequence after sequence, in the order in which
    they were reserved. It serves until one of its sequences is reserved again, truncated or freed.
    """

    __module__ = "rapt"

    def __init__(self, cache: PagedCache, step: _native.Step) -> None:
        self._cache = cache
        self._step: _native.Step | None = step
        self._positions, self._offsets = step.positions, step.offsets
        tables = step.pages, step.lengths, step.offsets, step.slots
        self._table, self._lengths, self._call_offsets, self._slots = map(
            cache._storage.for_calls, tables
        )
        self._ticket = np.array([id(self)])
        BY_TICKET[id(self)] = weakref.ref(self, functools.partial(BY_TICKET.pop, id(self)))

    @property
    def positions(self) -> Any:
        """(tokens,) int64: each new token's position in its sequence."""
        return self._cache._storage.in_kind(self._positions.copy())

    @property
    def offsets(self) -> Any:
        """(sequences + 1,) int64: sequence b owns the tokens from offsets[b] to offsets[b + 1]."""
        return self._cache._storage.in_kind(self._offsets.copy())

    def write(self, layer: int, k: ArrayT, v: ArrayT, *, layout: Layout = "bshd") -> None:
        """Store a layer's keys and values for the new tokens, once.

        Args:
            layer: From 0.
            k: (tokens, Hk, D), in any float type. If every sequence has L new tokens, it may also
                be (sequences, L, Hk, D).
            v: The same, with Dv channels. With `value_in_key`, it is k[..., :Dv].
            layout: "bhsd" puts heads before tokens.
        """
        layer = _scalars.integer("layer", layer)
        if self._is_in_graph():
            import rapt._paged.compiled as compiled

            compiled.write(self, layer, k, v, layout)
            return
        step = self._native_step()

        def store() -> None:
            slots = self._slots.reshape(_token_axes(step, "k", k, layout))
            self._cache._storage.write(layer, k, v, slots, layout)

        self._cache._manager.write(step, layer, store)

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
        layer = _scalars.integer("layer", layer)
        if self._is_in_graph():
            import rapt._paged.compiled as compiled

            return compiled.attend(self, layer, q, options)
        layout = options.get("layout", "bshd")
        return self._read(layer, q, layout, lambda: self._attend(layer, q, self._lengths, options))

    def __copy__(self) -> CacheStep:
        # Two steps over the same slots would each write a layer once.
        return self

    def __getstate__(self) -> dict[str, Any]:
        step = self._step
        return {
            "version": pickles.VERSION,
            "cache": self._cache,
            "positions": self._positions,
            "offsets": self._offsets,
            "number": None if step is None else step.number,
            "sequences": None if step is None else step.sequences.tolist(),
            "progress": None if step is None else self._cache._manager.progress(step),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._step = None
        if pickles.has_version(state):
            pickles.once_loaded(state["cache"], lambda: self._rejoin(state))
        else:
            pickles.migrate_step(state, self._resume)

    def _rejoin(self, state: dict[str, Any]) -> None:
        """The cache's record decides, since a thread may have used the step between the saves."""
        if state["sequences"]:
            state = {**state, "progress": state["cache"]._saved_steps.get(state["number"])}
        self._resume(state)

    def _resume(self, state: dict[str, Any]) -> None:
        cache = self._cache = state["cache"]
        self._positions, self._offsets = state["positions"], state["offsets"]
        if state["progress"] is not None:
            growths = list(zip(state["sequences"], np.diff(self._offsets).tolist(), strict=True))
            CacheStep.__init__(self, cache, cache._manager.resume(growths, state["progress"]))

    def _is_in_graph(self) -> bool:
        return _scalars.is_compiling() and self._cache._storage.is_torch and self._step is not None

    def _read(self, layer: int, q: Any, layout: object, body: Callable[[], Any]) -> Any:
        """Checks the step, the layer and q's shape, and holds the pages while `body` runs."""
        step = self._native_step()

        def load() -> Any:
            _token_axes(step, "q", q, layout)
            return body()

        return self._cache._manager.read(step, layer, load)

    def _attend(self, layer: int, q: Any, lengths: Any, options: dict[str, Any]) -> Any:
        offsets = self._call_offsets if len(q.shape) == 3 else None
        return self._cache._storage.attend(
            layer, q, lengths, page_table=self._table, cu_seqlens_q=offsets, **options
        )

    def _native_step(self) -> _native.Step:
        if self._step is None:
            raise ArgumentError(
                "this step is stale, since it was so when it was saved, or was saved without its "
                "cache; expected a new one from reserve"
            )
        return self._step
