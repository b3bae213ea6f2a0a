"""The catalogue of what can be timed: element types, shapes and kinds of work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from itertools import chain
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Function = Callable[..., Any]

VARIANTS = ("causal", "window", "documents", "alibi", "softcap")
_WINDOW = 256  # The keys that a query sees before its own.
_DOCUMENTS = 8
_SOFTCAP = 30.0


class DType(Enum):
    """Every type is stored in plain NumPy arrays, so that all libraries get the same bits."""

    # The 16-bit tolerances are eight times the type's epsilon. That of fp32 allows for long sums
    # and a fast exponential, and still refuses a kernel that computes in 16 bits.
    fp32 = 4, 2.0**-13
    bf16 = 2, 2.0**-4
    fp16 = 2, 2.0**-7

    def __init__(self, size_bytes: int, tolerance: float) -> None:
        self.size_bytes, self.tolerance = size_bytes, tolerance

    def narrow(self, values: Array) -> Array:
        """From float32 to the stored form. NumPy has no bf16, so its bits are stored."""
        if self is DType.bf16:
            return (values.view(np.uint32) >> 16).astype(np.uint16)
        return values.astype(f"f{self.size_bytes}", copy=False)

    def widen(self, stored: Array) -> Array:
        if self is DType.bf16:
            return (stored.astype(np.uint32) << 16).view(np.float32)
        return stored.astype(np.float32, copy=False)


class Dialect(NamedTuple):
    """How a library's functions capture an array, and where they find `tanh`."""

    table: Callable[[Array], Any]
    math: ModuleType


PLAIN_NUMPY = Dialect(np.asarray, np)


def is_causal(b: Any, h: Any, i: Any, j: Any) -> Any:
    return i >= j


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

    def functions(self, dialect: Dialect) -> tuple[Function, Function | None]:
        """The variant's mask function, which uses neither b nor h, and its score function."""
        if self.variant == "window":
            return lambda b, h, i, j: (i >= j) & (i - j <= _WINDOW), None
        if self.variant == "documents":
            numbers = np.arange(self.q_len) * _DOCUMENTS // self.q_len
            document = dialect.table(numbers.astype(np.int32))
            return lambda b, h, i, j: (i >= j) & (document[i] == document[j]), None
        if self.variant == "alibi":
            exponents = -8 * np.arange(1, self.heads + 1) / self.heads
            slopes = dialect.table(np.exp2(exponents).astype(np.float32))
            return is_causal, lambda score, b, h, i, j: score + slopes[h] * (j - i)
        if self.variant == "softcap":
            tanh = dialect.math.tanh
            return is_causal, lambda score, b, h, i, j: _SOFTCAP * tanh(score / _SOFTCAP)
        return is_causal, None

    def visible_keys(self, queries: Array) -> Array:
        """For each of these queries, which keys it sees. Causal masks align bottom-right."""
        is_visible, _ = self.functions(PLAIN_NUMPY)
        offset = self.kv_len - self.q_len if self.causal or self.variant else self.kv_len
        return np.asarray(is_visible(0, 0, queries[:, None] + offset, np.arange(self.kv_len)))

    @property
    def group(self) -> int:
        """The query heads that share one KV head."""
        return self.heads // self.kv_heads

    @property
    def hides_keys(self) -> bool:
        """Whether the causal mask hides anything: a lone query comes last, and sees every key."""
        return self.causal and self.q_len > 1

    @property
    def q_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.heads, self.q_len, self.head_size

    @property
    def kv_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.kv_heads, self.kv_len, self.head_size

    @cached_property
    def flops(self) -> int:
        """Two multiply-adds per channel for each visible (query, key) pair of each head."""
        pairs = self.q_len * self.kv_len
        if self.variant:
            is_visible, keys = self.functions(PLAIN_NUMPY)[0], np.arange(self.kv_len)
            pairs = sum(int(is_visible(0, 0, i, keys).sum()) for i in range(self.q_len))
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
    def score_bytes(self) -> int:
        """The size of the whole matrix of scores in fp32, hidden ones included."""
        return 4 * self.batch * self.heads * self.q_len * self.kv_len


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
    "contexts": [Shape(f"context-{n}", 1, 9, 3, n, n, 64, causal=True) for n in (64, 6144)],
    # These are the sizes of FlashAttention's published figures, which fill a large GPU.
    "large": [
        Shape("large-full", 2, 16, 16, 8192, 8192, 128, causal=False),
        Shape("large-causal", 2, 16, 16, 8192, 8192, 128, causal=True),
    ],
    "large-programmable": [
        Shape(f"{name}-8k", 2, 16, 16, 8192, 8192, 128, causal=False, variant=name)
        for name in VARIANTS
    ],
}
_TINY = Shape("tiny", 1, 8, 8, 1, 64, 64, causal=False)
_ONE_HEAD = Shape("one-head", 1, 1, 1, 65536, 65536, 64, causal=True)
# K and V fill 1 GiB in a 16-bit type.
_LARGE_DECODE = Shape("large-decode", 32, 32, 8, 1, 8192, 128, causal=False, from_memory=True)
NAMED_SHAPES = {
    shape.name: shape for shape in chain(*SHAPE_SETS.values(), [_TINY, _ONE_HEAD, _LARGE_DECODE])
}
# These are short, since no length changes what is compiled and the kernel's time should not show.
_NEW_VARIANTS = [
    Shape("new-plain", 1, 8, 8, 1024, 1024, 128, causal=True),
    Shape("new-functions", 1, 8, 8, 1024, 1024, 128, causal=False, variant="softcap"),
]
# Only the masks of these are built: attention over a million tokens would take hours.
_LONG_MASKS = [Shape("window-32k", 1, 1, 1, 2**15, 2**15, 64, causal=False, variant="window")] + [
    Shape(f"{name}-1m", 1, 1, 1, 2**20, 2**20, 64, causal=False, variant=name)
    for name in ("causal", "window", "documents")
]


@dataclass(frozen=True, eq=False)
class Work:
    name: str
    products: int  # The matrix products, of which the forward pass has two.
    visits: int  # How often arrays of the size of q, k, v and the output must be read or written.
    cpu_shapes: Sequence[Shape] = ()  # The defaults.
    gpu_shapes: Sequence[Shape] = ()  # Work that has none does not run on a GPU.

    def flops(self, shape: Shape) -> int:
        return shape.flops * self.products // 2

    def traffic_bytes(self, shape: Shape, dtype: DType) -> int:
        return shape.elements * self.visits * dtype.size_bytes

    def kind(self, shape: Shape) -> str:
        """Results are averaged only within one kind."""
        if shape.variant:
            return "programmable" if self is FORWARD else f"programmable {self.name}"
        if self is FORWARD and shape.q_len == 1:
            return shape.name if shape == _TINY else "decode"
        return self.name


_CPU_PREFILL, _DECODE = SHAPE_SETS["forward"], SHAPE_SETS["decode"]
_GPU_PREFILL = SHAPE_SETS["large"] + _CPU_PREFILL
_GPU_FORWARD = _GPU_PREFILL + _DECODE + SHAPE_SETS["large-programmable"]

FORWARD = Work("forward", 2, 1, _CPU_PREFILL, _GPU_FORWARD)
BACKWARD = Work("backward", 5, 2, _CPU_PREFILL, _GPU_PREFILL)
DROPOUT = Work("dropout", 7, 3, _CPU_PREFILL, _GPU_PREFILL)  # A forward and a backward pass.
JVP = Work("jvp", 7, 3, _CPU_PREFILL, _CPU_PREFILL)  # A forward and a tangent pass.
# The two backward passes of a gradient penalty. The second is both tangent passes.
PENALTY = Work("penalty", 20, 6, _CPU_PREFILL, _CPU_PREFILL)
MEMORY = Work("memory", 20, 6, [_ONE_HEAD])  # The bytes that each kind of derivative needs.
MASK = Work("mask", 0, 0, _LONG_MASKS)  # Building the block mask, with no attention.
PAGED = Work("paged", 2, 1, _DECODE, [_LARGE_DECODE, *_DECODE])
KEY_WEIGHTS = Work("key-weights", 2, 1, _CPU_PREFILL, _GPU_PREFILL)  # Two passes over q and k.
MODEL = Work("model", 2, 1, SHAPE_SETS["models"])  # A whole model whose attention has the shape.
GENERATE = Work("generate", 2, 1, SHAPE_SETS["contexts"])  # A token of one, after such a prompt.
FIRST_CALL = Work("first-call", 2, 1, _NEW_VARIANTS, _NEW_VARIANTS)
SWEEP = Work("sweep", 2, 1)  # A forward pass at doubling lengths, with its memory.


class Llama(NamedTuple):
    """The sizes of a model that its shape does not give."""

    layers: int
    vocabulary: int


# With their default shapes, the first has the size of GPT-2 and the second is SmolLM2-135M.
LLAMAS = {MODEL: Llama(12, 32_000), GENERATE: Llama(30, 49_152)}
DIFFERENTIATING = (BACKWARD, DROPOUT, JVP, PENALTY, MEMORY)
WORKS = (FORWARD, *DIFFERENTIATING, MASK, PAGED, KEY_WEIGHTS, *LLAMAS, FIRST_CALL, SWEEP)
