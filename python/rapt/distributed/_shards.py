"""Which tokens each rank holds.

A sequence is cut into two chunks for each rank, and a rank takes one from each end. Under a causal
mask the early chunk sees as much less as the late one sees more, at every step of the ring.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rapt import _scalars
from rapt._errors import ArgumentError, wrong_type
from rapt.distributed._agreement import agreement
from rapt.distributed._group import Group


class Chunk(NamedTuple):
    first: int  # In the whole sequence.
    offset: int  # In its rank's part.
    length: int

    def of_whole(self, x: torch.Tensor, dim: int) -> torch.Tensor:
        return x.narrow(dim, self.first, self.length)

    def of_part(self, x: torch.Tensor, dim: int) -> torch.Tensor:
        return x.narrow(dim, self.offset, self.length)


@dataclass(frozen=True)
class Shards:
    length: int
    ranks: int

    @classmethod
    def with_parts(cls, name: str, lengths: Sequence[int]) -> "Shards":
        shards = cls(sum(lengths), len(lengths))
        expected = [shards.part_length(rank) for rank in range(shards.ranks)]
        if list(lengths) != expected:
            raise ArgumentError(
                f"the ranks hold {list(lengths)} tokens of {name}; expected {expected}, "
                f"which rapt.distributed.shard makes of {shards.length}"
            )
        return shards

    def chunks(self, rank: int) -> tuple[Chunk, Chunk]:
        early = self._chunk(rank, 0)
        return early, self._chunk(2 * self.ranks - 1 - rank, early.length)

    def part_length(self, rank: int) -> int:
        return sum(chunk.length for chunk in self.chunks(rank))

    def longest_part(self) -> int:
        return -(-self.length // self.ranks)

    def part_of(self, x: torch.Tensor, dim: int, rank: int) -> torch.Tensor:
        return torch.cat([chunk.of_whole(x, dim) for chunk in self.chunks(rank)], dim)

    def _chunk(self, number: int, offset: int) -> Chunk:
        length, longer = divmod(self.length, 2 * self.ranks)
        return Chunk(number * length + min(number, longer), offset, length + (number < longer))


def shape_with(x: torch.Tensor, dim: int, length: int) -> list[int]:
    shape = list(x.shape)
    shape[dim] = length
    return shape


def shape_in_words(x: torch.Tensor, dim: int) -> str:
    """All that the ranks' parts have in common."""
    sizes = [str(size) for size in x.shape]
    sizes[dim] = "tokens"
    return f"{x.dtype} ({', '.join(sizes)}) on {x.device.type}"


def _token_axis(x: object, dim: object) -> int:
    if not isinstance(x, torch.Tensor):
        raise wrong_type("x", x, "a PyTorch tensor")
    axis = _scalars.integer("dim", dim)
    if not -x.ndim <= axis < x.ndim:
        raise ArgumentError(f"dim is {axis}; expected an axis of x, which is {tuple(x.shape)}")
    return axis % x.ndim


def shard(
    x: torch.Tensor, group: "dist.ProcessGroup | None" = None, *, dim: int = 1
) -> torch.Tensor:
    """A copy of this rank's tokens of `x`, which holds the whole sequence. Nothing is sent.

    Any length will do: the parts differ by at most one token.

    Args:
        x: Such as (batch, tokens, heads, channels), or token ids of (batch, tokens).
        group: By default, all the processes.
        dim: The axis of the tokens.
    """
    ranks, axis = Group(group), _token_axis(x, dim)
    return Shards(x.shape[axis], ranks.size).part_of(x, axis, ranks.rank)


def positions(
    length: int,
    group: "dist.ProcessGroup | None" = None,
    *,
    device: torch.device | str | None = None,
) -> torch.Tensor:
    """Where this rank's tokens lie in a sequence of `length`, as rotary embeddings need to know."""
    ranks = Group(group)
    chunks = Shards(_scalars.at_least(0, "length", length), ranks.size).chunks(ranks.rank)
    return torch.cat([torch.arange(c.first, c.first + c.length, device=device) for c in chunks])


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, axis: int, group: Group, shards: Shards) -> torch.Tensor:
        ctx.place = shards, axis, group.rank
        with agreement(group, "gather"):  # The whole sequence may not fit on every rank.
            whole = x.new_empty(shape_with(x, axis, shards.length))
            room = x.new_empty(math.prod(shape_with(x, axis, shards.longest_part())))
        for rank in range(group.size):
            shape = shape_with(x, axis, shards.part_length(rank))
            part = room[: math.prod(shape)].view(shape)
            if rank == group.rank:
                part.copy_(x)
            if part.numel() > 0:
                group.broadcast(part, rank)
            for chunk in shards.chunks(rank):
                chunk.of_whole(whole, axis).copy_(chunk.of_part(part, axis))
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        shards, axis, rank = ctx.place
        return shards.part_of(gradient, axis, rank), None, None, None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def gather(
    x: torch.Tensor, group: "dist.ProcessGroup | None" = None, *, dim: int = 1
) -> torch.Tensor:
    """The whole sequence, in order, from the parts that `shard` makes. Every rank must call it.

    The ranks are taken to compute one and the same loss from the result, so the gradient of `x`
    is this rank's part of the result's.

    Args:
        x: This rank's part.
        group: By default, all the processes.
        dim: The axis of the tokens.
    """
    ranks = Group(group)
    with agreement(ranks, "gather") as terms:
        axis = _token_axis(x, dim)
        ranks.check_carries("x", x)
        terms.alike["x"] = shape_in_words(x, axis)
        terms.own = (x.shape[axis],)
    shards = Shards.with_parts("x", [length for (length,) in terms.everyones])
    whole: torch.Tensor = _Gather.apply(x, axis, ranks, shards)
    return whole
