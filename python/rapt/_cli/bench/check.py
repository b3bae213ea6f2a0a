"""Whether an output is right, judged in float64 by code that no contender shares."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from rapt._cli.bench.dtypes import Array
from rapt._cli.bench.inputs import Inputs, visible_keys
from rapt._cli.bench.shapes import Shape
from rapt._cli.bench.variants import PLAIN_NUMPY

_SAMPLED_QUERIES = 16
# fp16's smallest step, below which a result cannot be any closer.
_LEAST_ERROR = 2.0**-24
# Of the central difference that differentiates a score function, to about 1e-9.
_STEP = 2.0**-12


class Judge(Protocol):
    def fault_in(self, answer: Any, /) -> str | None:
        """What is wrong with a call's answer, if anything."""


class SampledHead(NamedTuple):
    """One KV head and the sampled queries of its group, in float64."""

    b: int
    kv_head: int
    query_heads: slice
    q: Array
    k: Array
    v: Array
    weights: Array
    slopes: Array | float  # The derivative of the score function at each score.


class Expected:
    """The exact output for the sampled queries of every head."""

    def __init__(self, inputs: Inputs) -> None:
        shape = inputs.shape
        self._queries = sampled_queries(shape)
        self._tolerance = inputs.dtype.tolerance
        self._output = np.empty((shape.batch, shape.heads, len(self._queries), shape.head_size))
        self._noise = np.empty_like(self._output)
        for head in sampled_heads(inputs):
            self._output[head.b, head.query_heads] = head.weights @ head.v
            self._noise[head.b, head.query_heads] = np.sqrt(head.weights**2 @ head.v**2)

    def fault_in(self, output: Array) -> str | None:
        """What is wrong with this float32 output in the "bhsd" layout, if anything."""
        if not np.isfinite(output).all():
            return "its output is not finite"
        sampled = output[:, :, self._queries]
        return compare("output", sampled, self._output, self._noise, self._tolerance)


def sampled_queries(shape: Shape) -> Array:
    """The first, the last and a random few."""
    inner = np.random.default_rng(0).integers(shape.q_len, size=_SAMPLED_QUERIES - 2)
    return np.unique([0, *inner, shape.q_len - 1])


def sampled_heads(inputs: Inputs) -> Iterator[SampledHead]:
    shape, widen = inputs.shape, inputs.dtype.widen
    queries = sampled_queries(shape)
    visible = visible_keys(shape, queries)
    score_mod = None if shape.variant is None else shape.functions(PLAIN_NUMPY).score
    for b, kv_head in np.ndindex(shape.batch, shape.kv_heads):
        heads = slice(kv_head * shape.group, (kv_head + 1) * shape.group)
        q = widen(inputs.q[b, heads][:, queries]).astype(np.float64)
        k, v = (widen(array[b, kv_head]).astype(np.float64) for array in (inputs.k, inputs.v))
        scores, slopes = q @ k.T / np.sqrt(shape.head_size), 1.0
        if score_mod is not None:
            pairs = b, *np.ix_(np.arange(shape.heads)[heads], queries, np.arange(shape.kv_len))
            above, below = (score_mod(scores + step, *pairs) for step in (_STEP, -_STEP))
            scores, slopes = score_mod(scores, *pairs), (above - below) / (2 * _STEP)
        yield SampledHead(b, kv_head, heads, q, k, v, softmax(scores, visible), slopes)


def compare(name: str, actual: Array, exact: Array, noise: Array, tolerance: float) -> str | None:
    """Measure an error against the size of the result plus `noise`.

    That is the root sum of squares of the result's terms, which is how rounding errors add up. A
    fixed tolerance would pass anything on long sequences, whose results are close to zero.
    """
    if not np.isfinite(actual).all():
        return f"its {name} is not finite"
    error = np.abs(actual - exact)
    if (error > tolerance * (np.abs(exact) + noise) + _LEAST_ERROR).any():
        return f"its {name} is off by up to {error.max():.2g}"
    return None


def softmax(scores: Array, visible: Array) -> Array:
    # Scores of unit-normal inputs are far too small to overflow a float64 exponential.
    weights = np.exp(np.where(visible, scores, -np.inf))
    totals = weights.sum(axis=-1, keepdims=True)
    normalised: Array = weights / np.where(totals > 0, totals, 1)
    return normalised
