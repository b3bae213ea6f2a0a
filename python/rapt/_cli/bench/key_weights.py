"""`rapt.key_weights` as a contender, and the check of its totals."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import rapt
from rapt._cli.bench.check import compare, softmax
from rapt._cli.bench.contender import RAPT, Call, Spelling
from rapt._cli.bench.dtypes import FP32, Array, DType
from rapt._cli.bench.inputs import Form, Inputs, visible_keys
from rapt._cli.bench.native import Rapt

# The check holds the scores of this many queries at a time.
_QUERIES_AT_ONCE = 256


class KeyWeights:
    name = RAPT
    version = rapt.__version__

    def __init__(self, forward: Rapt) -> None:
        self._forward = forward

    def takes(self, dtype: DType) -> bool:
        return True

    def spellings(self, inputs: Inputs) -> Iterator[Spelling]:
        for form in self._forward.forms(inputs.shape):
            yield Spelling(str(form), partial(self._prepare, inputs, form))

    def _prepare(self, inputs: Inputs, form: Form) -> Call:
        arrays = self._forward.arrays
        run = partial(
            rapt.key_weights,
            *(arrays.wrap(array, inputs.dtype) for array in inputs.arrange(form)[:2]),
            layout=form.layout,
            causal=inputs.shape.causal,
            backend=self._forward.backend,
        )
        return Call(run, lambda: arrays.unwrap(run(), FP32))


class ExpectedTotals:
    """A total needs every query, so only the last KV head's are computed. Each other head's must
    add up to the same."""

    def __init__(self, inputs: Inputs) -> None:
        shape, widen = inputs.shape, inputs.dtype.widen
        k = widen(inputs.k[-1, -1]).astype(np.float64)
        self._totals = np.zeros(shape.kv_len)
        for first in range(0, shape.q_len, _QUERIES_AT_ONCE):
            queries = np.arange(first, min(first + _QUERIES_AT_ONCE, shape.q_len))
            visible = visible_keys(shape, queries)
            for q in inputs.q[-1, -shape.group :]:
                scores = widen(q[queries]).astype(np.float64) @ k.T / np.sqrt(shape.head_size)
                self._totals += softmax(scores, visible).sum(axis=0)

    def fault_in(self, totals: Array) -> str | None:
        sums = totals.sum(axis=-1, dtype=np.float64)
        no_noise = np.zeros(())
        return compare(
            "total weight", totals[-1, -1], self._totals, no_noise, FP32.tolerance
        ) or compare("sum of totals", sums, self._totals.sum(), no_noise, FP32.tolerance)
