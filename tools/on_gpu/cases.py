"""The kernels that are tuned and stressed, and the sizes of the calls that reach them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rapt import _cuda, _native

Shape = tuple[int, ...]  # The first three of these for cuda-sm80, and all of them for cuda-sm90.
SHAPE_FIELDS = ("warps", "strips", "tile", "stages", "registers", "takes_turns", "waits_late")


class Sizes(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int


class Scale(NamedTuple):
    checked: Sizes  # These leave partial tiles, and are small enough for the oracle.
    timed: Sizes  # These fill a large GPU, and overflow its cache.
    rehearsed: Sizes


_TRAINING = Scale(Sizes(2, 4, 2, 333, 517), Sizes(2, 64, 8, 8192, 8192), Sizes(1, 2, 1, 150, 170))
SCALES = {
    "forward": _TRAINING,
    "all_gradients": _TRAINING,
    "query_gradients": _TRAINING,
    "key_gradients": _TRAINING,
    "decode": Scale(Sizes(2, 8, 2, 1, 2500), Sizes(32, 32, 8, 1, 8192), Sizes(1, 4, 1, 1, 300)),
    "decode_wide": Scale(
        Sizes(2, 16, 2, 7, 2500), Sizes(32, 64, 8, 8, 8192), Sizes(1, 8, 1, 3, 300)
    ),
}
GRADIENTS = {"all_gradients": "qkv", "query_gradients": "q", "key_gradients": "kv"}
# The option that stands for each of the table's classes.
OPTIONS = {"plain": (), "masks": ("key_mask",), "score_terms": ("alibi",)}
PADDED_SIZES = range(32, 257, 32)
HEAD_SIZES = (128, 64, 256)  # The common ones, with the commonest first.


class Family(NamedTuple):
    kernels: Sequence[str]
    padded_sizes: range


FAMILIES = {
    "sm80": Family([name for name in SCALES if name != "all_gradients"], PADDED_SIZES),
    "sm90": Family([name for name in SCALES if name != "decode"], range(64, 257, 64)),
}


@dataclass(frozen=True)
class Case:
    """One row of the tiling table, in bfloat16."""

    kernel: str
    head_size: int  # One of its family's padded sizes.
    extras: str
    family: str = "sm80"

    def __str__(self) -> str:
        return f"{self.family} {self.kernel} {self.head_size} {self.extras}"

    @property
    def backend(self) -> str:
        return f"cuda-{self.family}"

    @property
    def is_decoding(self) -> bool:
        return self.kernel.startswith("decode")

    @property
    def takes_five_products(self) -> bool:
        """Whether a call that wants dQ reaches all_gradients, unless it has a sparse mask."""
        return self.family == "sm90" and self.head_size <= 128

    @property
    def exists(self) -> bool:
        """Whether any call reaches this row."""
        if self.kernel == "all_gradients":
            return self.takes_five_products
        return self.extras != "plain" or "blocks" not in self.options

    @property
    def options(self) -> tuple[str, ...]:
        needs_blocks = self.kernel == "query_gradients" and self.takes_five_products
        return OPTIONS[self.extras] + ("paged",) * self.is_decoding + ("blocks",) * needs_blocks

    def native(self, architecture: int) -> _native.CudaKernel:
        _cuda.prepare()
        sizes = self.head_size, self.head_size
        return _native.CudaKernel(
            architecture, self.kernel, "bfloat16", "bfloat16", *sizes, self.options, self.family
        )

    def row(self, architecture: int, shape: Shape) -> str:
        """The line of the tiling table that gives this case the shape."""
        key = architecture, self.kernel, self.head_size, self.head_size, self.extras
        return " ".join(map(str, key + shape))

    def force(self, architecture: int, shape: Shape) -> None:
        """Makes this process's calls take the shape."""
        _native.use_tiling_table(self.row(architecture, shape))
        if (taken := self.native(architecture).shape) != shape:
            raise ValueError(f"{self} takes the shape {taken}, since {shape} is not legal")


def groups_of_cases(
    family: str, kernels: Sequence[str], head_sizes: Sequence[int], extras: Sequence[str]
) -> Iterator[list[Case]]:
    """Each group has all the kernels of one head size. Plain calls matter most, and come first."""
    for each in dict.fromkeys(extras):
        for size in dict.fromkeys(head_sizes):
            cases = (Case(kernel, size, each, family) for kernel in dict.fromkeys(kernels))
            yield [case for case in cases if case.exists]
