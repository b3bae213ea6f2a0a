"""The two passes, as walks round the ring. At step s a rank holds the keys of s ranks before it."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch

from rapt._calls import Call
from rapt.distributed._agreement import agreement
from rapt.distributed._group import Group
from rapt.distributed._pairs import Pair, Pairs, Spread, token_axis
from rapt.distributed._shards import shape_with
from rapt.distributed._sums import Gradients, State, sum_type

_KEYS_CHANNEL, _GRADIENTS_CHANNEL = range(2)


class _Room:
    """Memory for any rank's k, v or both. It is taken before the ring starts, in case it fails."""

    def __init__(self, call: Call, spread: Spread, names: Iterable[str], dtype: Any = None) -> None:
        self._inputs = {name: call[name] for name in names}
        self._axis, self._keys = token_axis(call), spread.keys
        shapes = self._shapes(spread.keys.longest_part())
        self._memory = {
            name: call["k"].new_empty(math.prod(shape), dtype=dtype)
            for name, shape in shapes.items()
        }

    def for_keys_of(self, owner: int) -> dict[str, torch.Tensor]:
        shapes = self._shapes(self._keys.part_length(owner))
        return {name: self._memory[name][: math.prod(s)].view(s) for name, s in shapes.items()}

    def _shapes(self, length: int) -> dict[str, list[int]]:
        return {name: shape_with(x, self._axis, length) for name, x in self._inputs.items()}


class _Walk:
    """Brings each rank's keys in turn. A rank whose work fails goes on passing them, so that the
    others reach the end, and learn of its error there."""

    def __init__(self, group: Group, call: Call, spread: Spread) -> None:
        self._group = group
        self._own = {"k": call["k"], "v": call["v"]}
        self._rooms = [_Room(call, spread, "kv") for _ in range(min(2, group.size - 1))]
        self._error: Exception | None = None

    def __iter__(self) -> Iterator[tuple[int, dict[str, torch.Tensor]]]:
        """The owner and its k and v. The next ones arrive while the loop's body runs."""
        group, held, owner = self._group, self._own, self._group.rank
        for step in range(group.size - 1):
            following = (owner - 1) % group.size
            arriving = self._rooms[step % 2].for_keys_of(following)
            wait = group.pass_on([*held.values()], [*arriving.values()], _KEYS_CHANNEL)
            yield owner, held
            wait()
            owner, held = following, arriving
        yield owner, held

    def work(self, add: Callable[..., None], pairs: Iterable[Pair], *arguments: Any) -> None:
        try:
            for pair in pairs if self._error is None else ():
                add(pair, *arguments)
        except Exception as error:
            self._error = error

    def raise_error(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error


def forward(group: Group, call: Call, spread: Spread, make_pairs: Callable[[], Pairs]) -> State:
    with agreement(group, "attention"):
        pairs, state, walk = make_pairs(), State(call), _Walk(group, call, spread)
        for pair in pairs.without_keys():
            state.start(pair)
    for owner, held in walk:
        walk.work(state.add, pairs.with_keys_of(owner, **held))
    with agreement(group, "the end of attention"):
        walk.raise_error()
        state.finish()
    return state


def backward(
    group: Group, spread: Spread, number: int, prepare: Callable[[], tuple[Call, Pairs, Gradients]]
) -> dict[str, torch.Tensor]:
    """The gradients of k and v follow their keys one step behind, and one step further, home."""
    with agreement(group, "the backward pass of attention") as terms:
        # Ranks whose graphs differ may take two calls in different orders, and would mix them.
        terms.alike["the call of attention that is being differentiated"] = f"number {number}"
        call, pairs, gradients = prepare()
        walk, trail = _Walk(group, call, spread), _Trail(group, call, spread, gradients.wanted)
        for pair in pairs.without_keys():
            gradients.add(pair, {})
    for owner, held in walk:
        sums = trail.open(owner)
        walk.work(gradients.add, pairs.with_keys_of(owner, **held), sums)
        trail.pass_on(owner, sums)
    of_own_keys = trail.arrived()
    with agreement(group, "the end of the backward pass of attention"):
        walk.raise_error()
        return gradients.finish(of_own_keys)


class _Trail:
    """Carries the sums for dK and dV round the ring. While a rank adds up its own terms for one
    owner, the earlier ranks' sum for that owner arrives, and its sum for the last owner leaves."""

    def __init__(self, group: Group, call: Call, spread: Spread, wanted: Collection[str]) -> None:
        names = [name for name in "kv" if name in wanted]
        rooms = [
            _Room(call, spread, names, sum_type(call)) for _ in range(min(3, 2 * group.size - 1))
        ]
        self._group = group
        self._rooms, self._inbox = rooms[:2], rooms[-1]
        self._arriving: dict[str, torch.Tensor] = {}
        self._wait: Callable[[], None] = lambda: None

    def open(self, owner: int) -> dict[str, torch.Tensor]:
        self._rooms.reverse()
        return {name: x.zero_() for name, x in self._rooms[0].for_keys_of(owner).items()}

    def pass_on(self, owner: int, sums: dict[str, torch.Tensor]) -> None:
        for name, earlier in self.arrived().items():
            sums[name] += earlier
        if self._group.size == 1:
            self._arriving = sums
            return
        self._arriving = self._inbox.for_keys_of((owner - 1) % self._group.size)
        self._wait = self._group.pass_on(
            [*sums.values()], [*self._arriving.values()], _GRADIENTS_CHANNEL
        )

    def arrived(self) -> dict[str, torch.Tensor]:
        self._wait()
        return self._arriving
