"""The inputs of one problem, and the equivalent forms in which a contender may take them."""

from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from typing import Literal

import numpy as np

from rapt._cli.bench.dtypes import Array, DType
from rapt._cli.bench.shapes import Shape
from rapt._cli.bench.variants import PLAIN_NUMPY

Layout = Literal["bshd", "bhsd"]
LAYOUTS: tuple[Layout, ...] = ("bshd", "bhsd")

_CACHE_LINE_BYTES = 64


class Heads(Enum):
    """How grouped heads are presented."""

    AS_GIVEN = "as given"
    EXPANDED = "K and V expanded"  # Repeated for each query head, before the clock starts.
    FOLDED = "heads folded"  # A group's heads become more query rows of one head.


@dataclass(frozen=True)
class Form:
    layout: Layout
    heads: Heads = Heads.AS_GIVEN

    def __str__(self) -> str:
        return self.layout if self.heads is Heads.AS_GIVEN else f"{self.layout}, {self.heads.value}"

    def transpose(self, array: Array) -> Array:
        """A view that turns "bhsd" into this layout, or this layout into "bhsd"."""
        return array.swapaxes(1, 2) if self.layout == "bshd" else array


def plausible_forms(shape: Shape) -> list[Form]:
    """The forms in which a peer may be at its fastest."""
    choices = [Heads.AS_GIVEN]
    if shape.group > 1:
        # Folding moves the queries, so it needs a mask that hides nothing. Where it is possible,
        # it does the arithmetic of expanding on a fraction of the memory.
        choices.append(Heads.EXPANDED if shape.hides_keys else Heads.FOLDED)
    return [Form(layout, heads) for heads in choices for layout in LAYOUTS]


@dataclass(frozen=True)
class Inputs:
    """q, k and v in the "bhsd" layout and in their type's stored form."""

    shape: Shape
    dtype: DType
    q: Array
    k: Array
    v: Array

    def arrange(self, form: Form) -> tuple[Array, Array, Array]:
        """Contiguous copies of q, k and v in the given form."""
        k, v = self.k, self.v
        if form.heads is Heads.EXPANDED:
            k, v = (np.repeat(array, self.shape.group, axis=1) for array in (k, v))
        k, v = (aligned_copy(form.transpose(array)) for array in (k, v))
        return self.arrange_queries(form, self.q), k, v

    def arrange_queries(self, form: Form, array: Array) -> Array:
        """A contiguous copy, in the given form, of an array in the shape of `q`."""
        if form.heads is Heads.FOLDED:
            array = array.reshape(self.shape.batch, self.shape.kv_heads, -1, self.shape.head_size)
        return aligned_copy(form.transpose(array))

    def restore(self, form: Form, output: Array) -> Array:
        """The output for inputs in the given form, as float32 in the shape of `q`."""
        return self.dtype.widen(form.transpose(output).reshape(self.shape.q_shape))

    def restore_keys(self, form: Form, gradient: Array) -> Array:
        """The gradient of k or v in the given form, as float32 in the shape of `k`."""
        batch, kv_heads, *sizes = self.shape.kv_shape
        copies = self.dtype.widen(form.transpose(gradient)).reshape(batch, kv_heads, -1, *sizes)
        total: Array = copies.sum(axis=2)
        return total


def make_inputs(shape: Shape, dtype: DType) -> Inputs:
    """Unit-normal inputs, the same on every run."""
    generator = np.random.default_rng(0)
    q, k, v = (
        dtype.narrow(generator.standard_normal(sizes, np.float32))
        for sizes in (shape.q_shape, shape.kv_shape, shape.kv_shape)
    )
    return Inputs(shape, dtype, q, k, v)


def output_gradient(inputs: Inputs) -> Array:
    """A unit-normal gradient for the output, stored like `q` and the same on every run."""
    return _output_gradient(inputs.shape, inputs.dtype).copy()


# Every spelling asks twice, and on a large shape the drawing takes longer than all of its calls.
@lru_cache(maxsize=1)
def _output_gradient(shape: Shape, dtype: DType) -> Array:
    return dtype.narrow(np.random.default_rng(1).standard_normal(shape.q_shape, np.float32))


def visible_keys(shape: Shape, queries: Array) -> Array:
    """For each of these queries, which keys it sees. Causal masks align bottom-right."""
    if shape.variant is not None:
        is_visible = shape.functions(PLAIN_NUMPY).mask
        return np.asarray(is_visible(0, 0, queries[:, None], np.arange(shape.kv_len)))
    last_key = queries + (shape.kv_len - shape.q_len if shape.causal else shape.kv_len)
    visible: Array = np.arange(shape.kv_len) <= last_key[:, None]
    return visible


def aligned_copy(array: Array) -> Array:
    """A contiguous copy that starts on a cache line, as the peers' own allocators would give."""
    buffer = np.empty(array.nbytes + _CACHE_LINE_BYTES, np.uint8)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES
    copy = buffer[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
