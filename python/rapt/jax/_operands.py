"""A call as JAX carries it: arrays that are operands, and settings that a trace fixes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rapt._arrays import is_array
from rapt._calls import Call
from rapt._calls.parameters import LISTS, is_list

# None stands for a derivative that is known to be zero.
Arrays = Sequence[Any]


class Settings(NamedTuple):
    """All of a call but its arrays. It is hashable, as a primitive's parameters must be."""

    keys: tuple[str, ...]  # The key of each array. The first three are q, k and v.
    scalars: tuple[tuple[str, Any], ...]

    def joined(self, arrays: Arrays) -> Call:
        call = dict(self.scalars)
        for key, array in zip(self.keys, arrays, strict=True):
            if key in LISTS:
                call.setdefault(key, []).append(array)
            else:
                call[key] = array
        return call

    def place(self, key: str, n: int) -> int:
        """Where the nth array of a key is among all the arrays."""
        return self.keys.index(key) + n


def split(call: Call) -> tuple[Settings, Arrays]:
    arrays: list[tuple[str, Any]] = []
    scalars: list[tuple[str, Any]] = []
    for key in ("q", "k", "v", *sorted(call.keys() - {"q", "k", "v"})):
        if is_list(key, call[key]):
            arrays += [(key, array) for array in call[key]]
        else:
            (arrays if is_array(call[key]) else scalars).append((key, call[key]))
    keys, values = zip(*arrays, strict=True)
    return Settings(keys, tuple(scalars)), values


class Operands(NamedTuple):
    """What a pass reads. Each has the fields that it needs, and leaves the rest empty."""

    inputs: Arrays  # The call's arrays.
    saved: Arrays = ()  # The forward pass's out, lse and statistics.
    tangents: Arrays = ()  # One for each input.
    pushed: Arrays = ()  # The tangents of out and lse that follow from `tangents`.
    cotangents: Arrays = ()  # The gradients of out and lse.
    second_tangents: Arrays = ()  # Another direction in which the inputs move.
