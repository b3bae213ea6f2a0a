"""The sizes of the problems that are timed, and the work that they hold."""

from dataclasses import dataclass
from functools import cache
from itertools import chain

import numpy as np

from rapt._cli.bench.variants import PLAIN_NUMPY, VARIANTS, Dialect, Functions


@dataclass(frozen=True)
class Shape:
    name: str
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_size: int
    causal: bool
    variant: str | None = None  # The mask and score functions, if any. The lengths are then equal.
    from_memory: bool = False  # No call may find its inputs in the processor's caches.

    def functions(self, dialect: Dialect) -> Functions:
        assert self.variant is not None
        return VARIANTS[self.variant](dialect, self.heads, self.q_len)

    @property
    def group(self) -> int:
        """The query heads that share one KV head."""
        return self.heads // self.kv_heads

    @property
    def hides_keys(self) -> bool:
        """Whether the mask hides anything: a lone query comes last, and sees every key."""
        return self.causal and self.q_len > 1

    @property
    def q_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.heads, self.q_len, self.head_size

    @property
    def kv_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.kv_heads, self.kv_len, self.head_size

    @property
    def flops(self) -> int:
        """Two multiply-adds per channel for each visible (query, key) pair of each head."""
        pairs = self.q_len * self.kv_len
        if self.variant is not None:
            pairs = _visible_pairs(self)
        elif self.causal:
            rows = min(self.q_len, self.kv_len)  # Any earlier queries see nothing.
            pairs = rows * self.kv_len - rows * (rows - 1) // 2
        return 4 * self.head_size * pairs * self.heads * self.batch

    @property
    def elements(self) -> int:
        """The size of q, k, v and the output together: the least traffic of any kernel."""
        rows = self.heads * self.q_len + self.kv_heads * self.kv_len
        return 2 * self.batch * rows * self.head_size

    @property
    def scores(self) -> int:
        """The size of the whole matrix of scores, hidden ones included."""
        return self.batch * self.heads * self.q_len * self.kv_len

    def without_lengths(self) -> str:
        """In words, what the shapes of a sweep share."""
        return (
            f"batch {self.batch}, heads {self.heads}/{self.kv_heads}, head size {self.head_size}, "
            + ("causal" if self.causal else "no mask")
        )

    def __str__(self) -> str:
        return (
            f"{self.name}: batch {self.batch}, heads {self.heads}/{self.kv_heads}, "
            f"{self.q_len} x {self.kv_len}, head size {self.head_size}"
            + (", causal" if self.causal else "")
            + (f", {self.variant} as a function" if self.variant else "")
        )


@cache
def _visible_pairs(shape: Shape) -> int:
    is_visible, keys = shape.functions(PLAIN_NUMPY).mask, np.arange(shape.kv_len)
    return sum(int(is_visible(0, 0, query, keys).sum()) for query in range(shape.q_len))


SHAPE_SETS = {
    "forward": [
        Shape("encoder", 8, 12, 12, 512, 512, 64, causal=False),
        Shape("small-decoder", 1, 12, 12, 1024, 1024, 64, causal=True),
        Shape("grouped", 1, 32, 8, 2048, 2048, 128, causal=True),
        Shape("long", 1, 4, 4, 8192, 8192, 64, causal=True),
        Shape("short", 64, 12, 12, 64, 64, 32, causal=False),
    ],
    "decode": [
        Shape("decode-long", 1, 32, 8, 1, 32768, 128, causal=False, from_memory=True),
        Shape("decode-batch", 8, 32, 8, 1, 4096, 128, causal=False, from_memory=True),
        Shape("decode-plain", 4, 32, 32, 1, 2048, 128, causal=False, from_memory=True),
    ],
    "programmable": [
        Shape(name, 1, 8, 8, 4096, 4096, 64, causal=False, variant=name) for name in VARIANTS
    ],
    "models": [
        Shape("model-plain", 1, 12, 12, 1000, 1000, 64, causal=True),
        Shape("model-grouped", 1, 9, 3, 1000, 1000, 64, causal=True),
    ],
    # The sizes of FlashAttention's published figures, which fill a large GPU.
    "large": [
        Shape("large-full", 2, 16, 16, 8192, 8192, 128, causal=False),
        Shape("large-causal", 2, 16, 16, 8192, 8192, 128, causal=True),
    ],
    "large-programmable": [
        Shape(f"{name}-8k", 2, 16, 16, 8192, 8192, 128, causal=False, variant=name)
        for name in VARIANTS
    ],
}
MODEL_LAYERS = 12  # With 12 heads of 64, that gives the size of GPT-2.
TINY = Shape("tiny", 1, 8, 8, 1, 64, 64, causal=False)
ONE_HEAD = Shape("one-head", 1, 1, 1, 65536, 65536, 64, causal=True)
# K and V fill 1 GiB in a 16-bit type.
LARGE_DECODE = Shape("large-decode", 32, 32, 8, 1, 8192, 128, causal=False, from_memory=True)
# Short, since no length changes what is compiled, and the kernel's own time should not show.
NEW_VARIANTS = [
    Shape("new-plain", 1, 8, 8, 1024, 1024, 128, causal=True),
    Shape("new-functions", 1, 8, 8, 1024, 1024, 128, causal=False, variant="softcap"),
]
# Only their masks are built: attention over a million tokens would take hours.
LONG_MASKS = [
    Shape(f"{variant}-{suffix}", 1, 1, 1, length, length, 64, causal=False, variant=variant)
    for variant, suffix, length in (
        ("window", "32k", 2**15),
        ("causal", "1m", 2**20),
        ("window", "1m", 2**20),
        ("documents", "1m", 2**20),
    )
]

NAMED_SHAPES = {
    shape.name: shape for shape in chain(*SHAPE_SETS.values(), [TINY, ONE_HEAD, LARGE_DECODE])
}
