"""What can be done on a shape, and how much more that is than its forward pass."""

from dataclasses import dataclass

from rapt._cli.bench.dtypes import DType
from rapt._cli.bench.shapes import TINY, Shape


@dataclass(frozen=True)
class Work:
    name: str
    products: int  # The matrix products, of which the forward pass has two.
    visits: int  # How often arrays of the size of q, k, v and the output must be read or written.

    def flops(self, shape: Shape) -> int:
        return shape.flops * self.products // 2

    def traffic_bytes(self, shape: Shape, dtype: DType) -> int:
        return shape.elements * self.visits * dtype.size_bytes

    def kind(self, shape: Shape) -> str:
        """Results are averaged only within one kind."""
        if shape.variant is not None:
            return "programmable" if self is FORWARD else f"programmable {self.name}"
        if self is FORWARD and shape == TINY:
            return shape.name
        return "decode" if self is FORWARD and shape.q_len == 1 else self.name


FORWARD = Work("forward", products=2, visits=1)
BACKWARD = Work("backward", products=5, visits=2)
DROPOUT = Work("dropout", products=7, visits=3)  # A forward and a backward pass.
MEMORY = Work("memory", products=7, visits=3)  # Likewise, measured in bytes and not timed.
MASK = Work("mask", products=0, visits=0)  # Building the block mask, with no attention.
PAGED = Work("paged", products=2, visits=1)  # A forward pass over a cache in pages.
KEY_WEIGHTS = Work("key-weights", products=2, visits=1)  # Two passes over q and k.
MODEL = Work("model", products=2, visits=1)  # A whole model whose attention has the shape.
FIRST_CALL = Work("first-call", products=2, visits=1)  # A forward pass in a new process.
SWEEP = Work("sweep", products=2, visits=1)  # A forward pass at doubling lengths, with its memory.

WORKS = {
    work.name: work
    for work in (
        FORWARD,
        BACKWARD,
        DROPOUT,
        MEMORY,
        MASK,
        PAGED,
        KEY_WEIGHTS,
        MODEL,
        FIRST_CALL,
        SWEEP,
    )
}
TRAINING = (BACKWARD, DROPOUT, MEMORY)
