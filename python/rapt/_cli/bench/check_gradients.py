"""Whether gradients are right, judged in float64 by code that no contender shares."""

from typing import NamedTuple

import numpy as np

from rapt._cli.bench.check import compare, sampled_heads, sampled_queries
from rapt._cli.bench.dtypes import Array
from rapt._cli.bench.inputs import Inputs, output_gradient


class Gradients(NamedTuple):
    """In float32 and the "bhsd" layout."""

    dq: Array
    dk: Array
    dv: Array


def probe_gradient(inputs: Inputs) -> Array:
    """The output's gradient, with zeros in all but the sampled queries.

    The gradients of every key then follow from those few queries, in time linear in the length.
    """
    sampled = np.isin(np.arange(inputs.shape.q_len), sampled_queries(inputs.shape))
    gradient = output_gradient(inputs)
    gradient[:, :, ~sampled] = 0
    return gradient


class ExpectedGradients:
    """The whole of dq, dk and dv under `probe_gradient`, with errors measured as `Expected` does.

    `dropout` holds the factor of each weight of the sampled queries.
    """

    def __init__(self, inputs: Inputs, dropout: Array | None = None) -> None:
        shape = inputs.shape
        queries = sampled_queries(shape)
        upstream = inputs.dtype.widen(probe_gradient(inputs)[:, :, queries]).astype(np.float64)
        self._tolerance = inputs.dtype.tolerance
        sizes = shape.q_shape, shape.kv_shape, shape.kv_shape
        self._exact = Gradients(*(np.zeros(size, np.float32) for size in sizes))
        self._noise = Gradients(*(np.zeros(size, np.float32) for size in sizes))

        for head in sampled_heads(inputs):
            rows = head.b, head.query_heads
            survivors = head.weights if dropout is None else head.weights * dropout[rows]
            d_out = upstream[rows]
            terms = survivors * (d_out @ head.v.T)
            d_scores = terms - head.weights * terms.sum(axis=-1, keepdims=True)
            d_scores *= head.slopes / np.sqrt(shape.head_size)
            # The squares of the same terms. A row's sum comes from the output, and has its size.
            output_squares = (survivors @ head.v) ** 2 + survivors**2 @ head.v**2
            sum_squares = (d_out**2 * output_squares).sum(axis=-1, keepdims=True)
            squares = survivors**2 * (d_out**2 @ head.v.T**2) + head.weights**2 * sum_squares
            squares = squares / shape.head_size + d_scores**2

            keys = head.b, head.kv_head
            self._exact.dq[rows][:, queries] = d_scores @ head.k
            self._noise.dq[rows][:, queries] = np.sqrt(squares @ head.k**2)
            self._exact.dk[keys] = _sum_over_queries(d_scores, head.q)
            self._noise.dk[keys] = np.sqrt(_sum_over_queries(squares, head.q**2))
            self._exact.dv[keys] = _sum_over_queries(survivors, d_out)
            self._noise.dv[keys] = np.sqrt(_sum_over_queries(survivors**2, d_out**2))

    def fault_in(self, gradients: Gradients) -> str | None:
        """What is wrong with these gradients, if anything."""
        for name, *arrays in zip(
            Gradients._fields, gradients, self._exact, self._noise, strict=True
        ):
            actual, exact, noise = arrays
            if fault := compare(name, actual, exact, noise, self._tolerance):
                return fault
        return None


def _sum_over_queries(pairs: Array, rows: Array) -> Array:
    """From (heads, queries, keys) and (heads, queries, channels) to (keys, channels)."""
    return np.tensordot(pairs, rows, axes=([0, 1], [0, 1]))
