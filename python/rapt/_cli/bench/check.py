"""Whether an output is right, judged in float64 by code that no contender shares."""

import numpy as np

from rapt._cli.bench.dtypes import Array
from rapt._cli.bench.inputs import Inputs, visible_keys

_SAMPLED_QUERIES = 16


class Expected:
    """The exact output for some queries of every head: the first, the last and a random few.

    An error is measured against the size of the output plus the root sum of squares of its terms,
    which is how rounding errors add up. A fixed tolerance would pass anything on long sequences,
    whose outputs are close to zero.
    """

    def __init__(self, inputs: Inputs) -> None:
        shape, widen = inputs.shape, inputs.dtype.widen
        inner = np.random.default_rng(0).integers(shape.q_len, size=_SAMPLED_QUERIES - 2)
        self._queries = np.unique([0, *inner, shape.q_len - 1])
        self._tolerance = inputs.dtype.tolerance
        self._output = np.empty((shape.batch, shape.heads, len(self._queries), shape.head_size))
        self._unit = np.empty_like(self._output)

        visible = visible_keys(shape, self._queries)
        for b, kv_head in np.ndindex(shape.batch, shape.kv_heads):
            heads = slice(kv_head * shape.group, (kv_head + 1) * shape.group)
            q = widen(inputs.q[b, heads][:, self._queries]).astype(np.float64)
            k, v = (widen(array[b, kv_head]).astype(np.float64) for array in (inputs.k, inputs.v))
            weights = _weights(q, k, visible)
            self._output[b, heads] = output = weights @ v
            self._unit[b, heads] = np.abs(output) + np.sqrt(weights**2 @ v**2)

    def fault_in(self, output: Array) -> str | None:
        """What is wrong with this float32 output in the "bhsd" layout, if anything."""
        if not np.isfinite(output).all():
            return "its output is not finite"
        error = np.abs(output[:, :, self._queries] - self._output)
        # The floor is fp16's smallest step, below which an output cannot be any closer.
        if (error > self._tolerance * self._unit + 2.0**-24).any():
            return f"its output is off by up to {error.max():.2g}"
        return None


def _weights(q: Array, k: Array, visible: Array) -> Array:
    # Scores of unit-normal inputs are far too small to overflow a float64 exponential.
    weights = np.exp(q @ k.T / np.sqrt(q.shape[-1])) * visible
    totals = weights.sum(axis=-1, keepdims=True)
    normalised: Array = weights / np.where(totals > 0, totals, 1)
    return normalised
