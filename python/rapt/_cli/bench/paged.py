"""Rapt on a cache in shuffled pages, as a server holds one."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import rapt
from rapt._cli.bench.contender import RAPT, Call, Spelling
from rapt._cli.bench.dtypes import Array, DType
from rapt._cli.bench.inputs import Form, Inputs, aligned_copy
from rapt._cli.bench.native import Rapt

PAGE_SIZE = 16

_FORM = Form("bhsd")  # Each head's share of a page is then one run of memory.


class Paged:
    name = RAPT
    version = rapt.__version__

    def __init__(self, dense: Rapt) -> None:
        self._arrays = dense.arrays
        self._backend = dense.backend

    def takes(self, dtype: DType) -> bool:
        return True

    def spellings(self, inputs: Inputs) -> Iterator[Spelling]:
        yield Spelling(f"{_FORM}, shuffled pages of {PAGE_SIZE}", partial(self._prepare, inputs))

    def _prepare(self, inputs: Inputs) -> Call:
        shape, dtype = inputs.shape, inputs.dtype
        pages = shape.batch * -(-shape.kv_len // PAGE_SIZE)
        table = np.random.default_rng(0).permutation(pages).reshape(shape.batch, -1)
        arrays = (
            inputs.arrange_queries(_FORM, inputs.q),
            *(_in_pages(array, table) for array in (inputs.k, inputs.v)),
        )
        run = partial(
            rapt.attention_cached,
            *(self._arrays.wrap(array, dtype) for array in arrays),
            kv_lengths=self._arrays.place(np.full(shape.batch, shape.kv_len)),
            page_table=self._arrays.place(table),
            layout=_FORM.layout,
            causal=shape.causal,
            backend=self._backend,
        )
        return Call(run, lambda: inputs.restore(_FORM, self._arrays.unwrap(run(), dtype)))


def _in_pages(array: Array, table: Array) -> Array:
    """(sequences, heads, tokens, channels) as (pages, heads, slots, channels)."""
    _, heads, tokens, channels = array.shape
    zero = np.zeros((), array.dtype)
    pages = aligned_copy(np.broadcast_to(zero, (table.size, heads, PAGE_SIZE, channels)))
    for (sequence, number), page in np.ndenumerate(table):
        first = number * PAGE_SIZE
        pages[page, :, : tokens - first] = array[sequence, :, first : first + PAGE_SIZE]
    return pages
