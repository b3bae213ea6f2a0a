"""The inputs of one problem, and the equivalent forms in which a library may take them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from rapt._cli.bench.problems import Array, DType, Shape

# A peer may prefer grouped heads in one of two other forms.
EXPANDED = "K and V expanded"  # They are repeated for each query head, before the clock starts.
FOLDED = "heads folded"  # A group's heads become more query rows of one head.

_CACHE_LINE_BYTES = 64


class Form(NamedTuple):
    layout: Literal["bshd", "bhsd"]
    heads: str | None = None

    def __str__(self) -> str:
        return f"{self.layout}, {self.heads}" if self.heads else self.layout

    def transpose(self, array: Array) -> Array:
        """A view that turns "bhsd" into this layout, or this layout into "bhsd"."""
        return array.swapaxes(1, 2) if self.layout == "bshd" else array


BSHD, BHSD = Form("bshd"), Form("bhsd")


def plausible_forms(shape: Shape) -> list[Form]:
    """The forms in which a peer may be at its fastest."""
    if shape.group == 1:
        return [BSHD, BHSD]
    # Folding moves the queries, so it needs a mask that hides nothing. Where it is possible, it
    # does the arithmetic of expanding on a fraction of the memory.
    heads = EXPANDED if shape.hides_keys else FOLDED
    return [BSHD, BHSD, Form("bshd", heads), Form("bhsd", heads)]


@dataclass
class Inputs:
    """Unit-normal q, k and v, the same on every run, in "bhsd" and their type's stored form."""

    shape: Shape
    dtype: DType
    seed: int = 0

    def __post_init__(self) -> None:
        generator = np.random.default_rng(self.seed)
        self.q, self.k, self.v = (
            self.dtype.narrow(generator.standard_normal(sizes, np.float32))
            for sizes in (self.shape.q_shape, self.shape.kv_shape, self.shape.kv_shape)
        )

    @cached_property
    def grad_out(self) -> Array:
        values = np.random.default_rng(1).standard_normal(self.shape.q_shape, np.float32)
        return self.dtype.narrow(values)

    @cached_property
    def tangents(self) -> "Inputs":
        """The direction in which q, k and v move."""
        return Inputs(self.shape, self.dtype, seed=2)

    def arrange(self, form: Form) -> tuple[Array, Array, Array]:
        """Contiguous copies of q, k and v in the given form."""
        k, v = self.k, self.v
        if form.heads == EXPANDED:
            k, v = (np.repeat(array, self.shape.group, axis=1) for array in (k, v))
        k, v = (aligned_copy(form.transpose(array)) for array in (k, v))
        return self.arrange_queries(form, self.q), k, v

    def arrange_queries(self, form: Form, array: Array) -> Array:
        """A contiguous copy, in the given form, of an array in the shape of `q`."""
        if form.heads == FOLDED:
            array = array.reshape(self.shape.batch, self.shape.kv_heads, -1, self.shape.head_size)
        return aligned_copy(form.transpose(array))

    def restore(self, output: Array) -> Array:
        """An output in "bhsd", whose heads may be folded, as float32 in the shape of `q`."""
        return self.dtype.widen(output.reshape(self.shape.q_shape))

    def restore_keys(self, gradient: Array) -> Array:
        """dk or dv in "bhsd", whose heads may be expanded, as float32 in the shape of `k`."""
        batch, kv_heads, *sizes = self.shape.kv_shape
        total: Array = self.dtype.widen(gradient).reshape(batch, kv_heads, -1, *sizes).sum(axis=2)
        return total


def aligned_copy(array: Array) -> Array:
    """A contiguous copy that starts on a cache line, as the peers' own allocators would give."""
    buffer = np.empty(array.nbytes + _CACHE_LINE_BYTES, np.uint8)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES
    copy = buffer[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def in_pages(array: Array, table: Array, page_size: int) -> Array:
    """From [sequence, head, token, channel] to [page, head, slot, channel]."""
    _, heads, tokens, channels = array.shape
    zero = np.zeros((), array.dtype)
    pages = aligned_copy(np.broadcast_to(zero, (table.size, heads, page_size, channels)))
    for (sequence, number), page in np.ndenumerate(table):
        first = number * page_size
        pages[page, :, : tokens - first] = array[sequence, :, first : first + page_size]
    return pages
