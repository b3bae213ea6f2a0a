"""One rank's share of a call, as ordinary calls on a chunk of queries and a chunk of keys."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from rapt import _native
from rapt._calls import ATTEND, Call
from rapt._calls.functions import without_mask
from rapt._calls.parameters import map_arrays, named_arrays
from rapt._torch import passes
from rapt.distributed._shards import Chunk, Shards, shape_with

Tensors = Mapping[str, torch.Tensor]
_NO_KEYS = Chunk(0, 0, 0)


def token_axis(call: Call) -> int:
    return -2 if call.get("layout") == "bhsd" else -3


def with_arrays(call: Call, arrays: Mapping[str, Any]) -> Call:
    """A copy of the call, with these in place of its arrays of the same names."""
    return map_arrays(call, lambda _key, name, own: arrays.get(name, own))


def check(call: Call, builds: bool = False) -> tuple[tuple[int, ...], bool, Any]:
    """The result's shape, whether any row may see a key, and any block mask that it `builds`."""
    return _native.check_call(passes.arguments_of(ATTEND, dict(call)), builds)


@dataclass(frozen=True)
class Spread:
    """How a call's tokens lie over the ranks, and which rank this is."""

    queries: Shards
    keys: Shards
    rank: int


class Pair(NamedTuple):
    """A call on these rows and keys alone, in global positions."""

    rows: Chunk
    keys: Chunk
    call: Call


def cut(call: Call, arrays: Tensors, rows: Chunk, keys: Chunk) -> dict[str, torch.Tensor]:
    """Views of what bears on these rows and keys, in arrays shaped like the call's of that name."""

    def whole(x: torch.Tensor, chunk: Chunk, dim: int) -> torch.Tensor:
        return x if x.shape[dim] == 1 else chunk.of_whole(x, dim)

    views = dict(arrays)
    for name, x in arrays.items():
        if name in ("q", "k", "v"):
            views[name] = (rows if name == "q" else keys).of_part(x, token_axis(call))
        elif name == "key_mask":
            views[name] = whole(x, keys, -1)
        elif name.startswith("bias") or (name == "mask" and "mask" in call):
            views[name] = whole(whole(x, rows, -2), keys, -1)
    return views


def _stand_in(call: Call, name: str, length: int) -> torch.Tensor:
    """Shaped as that input of the whole sequence, in no memory."""
    x: torch.Tensor = call[name]
    return x.new_zeros(()).expand(shape_with(x, token_axis(call), length))


def _restricted(call: Call, rows: Chunk, keys: Chunk, **held: torch.Tensor) -> Call:
    part = with_arrays(call, cut(call, named_arrays(call) | held, rows, keys))
    start = call["q_start"]
    return part | {"q_start": (start if isinstance(start, int) else start.long()) + rows.first}


def check_whole(call: Call, spread: Spread) -> None:
    """Raises what the call would raise in one process."""
    lengths = {"q": spread.queries.length, "k": spread.keys.length, "v": spread.keys.length}
    check(call | {name: _stand_in(call, name, length) for name, length in lengths.items()})


def build_masks(call: Call, spread: Spread) -> list[_native.BlockMask | None]:
    """The mask function's blocks for each of this rank's chunks of queries, over all the keys."""
    if "_mask_tables" not in call or call["q"].is_cuda:
        return [None, None]
    length = spread.keys.length
    held = {name: _stand_in(call, name, length) for name in "kv"}
    return [
        check(_restricted(call, rows, Chunk(0, 0, length), **held), builds=True)[2]
        for rows in spread.queries.chunks(spread.rank)
    ]


class Pairs:
    """`call` holds this rank's q, k and v, the whole sequence's options, and a q_start."""

    def __init__(self, call: Call, spread: Spread, masks: list[_native.BlockMask | None]) -> None:
        self._call = call
        self._keys = spread.keys
        chunks = zip(spread.queries.chunks(spread.rank), masks, strict=True)
        self._rows = [(rows, blocks) for rows, blocks in chunks if rows.length > 0]

    def without_keys(self) -> Iterator[Pair]:
        """One for each chunk of queries. Only these have the sinks, so each row meets its once."""
        for rows, _ in self._rows:
            part = without_mask(_restricted(self._call, rows, _NO_KEYS))
            yield Pair(rows, _NO_KEYS, part | {"_first_key": 0})

    def with_keys_of(self, owner: int, k: torch.Tensor, v: torch.Tensor) -> Iterator[Pair]:
        """All but those that the band or the block mask hides whole."""
        for rows, blocks in self._rows:
            for keys in self._keys.chunks(owner):
                part = _restricted(self._call, rows, keys, k=k, v=v)
                part |= {"sinks": None, "_blocks": blocks, "_first_key": keys.first}
                if check(part, builds=True)[1]:
                    yield Pair(rows, keys, part)
