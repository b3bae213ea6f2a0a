"""Whether an answer is right, judged in float64 by code that no contender shares."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import rapt
from rapt._cli.bench.inputs import Inputs
from rapt._cli.bench.problems import PLAIN_NUMPY, Array, DType, Shape

Judge = Callable[[Any], str | None]  # It says what is wrong with an answer, if anything.

DROPOUT_OPTIONS: dict[str, Any] = {"dropout": 0.1, "seed": 0}
MASK_BLOCK = 128  # The size of the blocks by which a built mask is checked.

_SAMPLED_QUERIES = 16
_LEAST_ERROR = 2.0**-24  # No result in fp16 can be closer than its smallest step.
_STEP = 2.0**-12  # A central difference with this step is right to about 1e-9.
_TANGENT_NOISE = 4  # A tangent has the terms of its result, each times a logit's tangent, and more.
_QUERIES_AT_ONCE = 64  # The check of totals holds the scores of so many queries at a time.
_PROBED_KEYS = 1024  # A probe of the dropout mask reads each key as one bit of a channel.
_SIGMAS = 6  # How far the count of dropped pairs may stray from its mean.


def compare(name: str, actual: Array, exact: Any, noise: Any, dtype: DType) -> str | None:
    """Measure an error against the size of the result plus `noise`.

    The noise is the root sum of squares of the result's terms, which is how rounding errors add
    up. A fixed tolerance would pass anything on long sequences, whose results are close to zero.
    """
    if not np.isfinite(actual).all():
        return f"its {name} is not finite"
    error = np.abs(actual - exact)
    if (error > dtype.tolerance * (np.abs(exact) + noise) + _LEAST_ERROR).any():
        return f"its {name} is off by up to {error.max():.2g}"
    return None


class _Head:
    """The exact attention weights of one KV head, for some queries of each head in its group.

    q, k and v are first moved by `shift` times their tangents.
    """

    def __init__(
        self, inputs: Inputs, b: int, kv_head: int, queries: Array, shift: float = 0
    ) -> None:
        shape = inputs.shape
        heads = slice(kv_head * shape.group, (kv_head + 1) * shape.group)
        self.rows = b, heads

        def own_part(whole: Inputs) -> list[Array]:
            parts = whole.q[self.rows][:, queries], whole.k[b, kv_head], whole.v[b, kv_head]
            return [inputs.dtype.widen(part).astype(np.float64) for part in parts]

        parts = own_part(inputs)
        if shift:
            tangents = own_part(inputs.tangents)
            parts = [x + shift * tangent for x, tangent in zip(parts, tangents, strict=True)]
        self.q, self.k, self.v = parts
        scores = self.q @ self.k.T / np.sqrt(shape.head_size)
        self.slopes = 1.0  # The derivative of the score function at each score.
        if score_mod := shape.functions(PLAIN_NUMPY)[1]:
            pairs = b, *np.ix_(np.arange(shape.heads)[heads], queries, np.arange(shape.kv_len))
            above, below = (score_mod(scores + step, *pairs) for step in (_STEP, -_STEP))
            scores, self.slopes = score_mod(scores, *pairs), (above - below) / (2 * _STEP)
        # Scores of unit-normal inputs are far too small to overflow a float64 exponential.
        weights = np.exp(np.where(shape.visible_keys(queries), scores, -np.inf))
        totals = weights.sum(axis=-1, keepdims=True)
        self.weights = weights / np.where(totals > 0, totals, 1)


def _sampled_queries(shape: Shape) -> Array:
    """The first, the last and a random few."""
    inner = np.random.default_rng(0).integers(shape.q_len, size=_SAMPLED_QUERIES - 2)
    return np.unique([0, *inner, shape.q_len - 1])


def _tangents(results_at: Callable[[float], list[Array]]) -> list[Array]:
    """Each result holds exact values and their noise, and so does its tangent."""
    pairs = zip(results_at(_STEP), results_at(-_STEP), strict=True)
    return [
        np.stack([(above[0] - below[0]) / (2 * _STEP), _TANGENT_NOISE * above[1]])
        for above, below in pairs
    ]


def _exact_output(inputs: Inputs, shift: float) -> list[Array]:
    shape, queries = inputs.shape, _sampled_queries(inputs.shape)
    exact, noise = both = np.empty((2, shape.batch, shape.heads, len(queries), shape.head_size))
    for b, kv_head in np.ndindex(shape.batch, shape.kv_heads):
        head = _Head(inputs, b, kv_head, queries, shift)
        exact[head.rows] = head.weights @ head.v
        noise[head.rows] = np.sqrt(head.weights**2 @ head.v**2)
    return [both]


def output_judge(inputs: Inputs, *, of_tangent: bool = False) -> Judge:
    """Judges the sampled queries of every head of an output in float32 and "bhsd"."""
    dtype, queries = inputs.dtype, _sampled_queries(inputs.shape)
    output_at = partial(_exact_output, inputs)
    ((exact, noise),) = _tangents(output_at) if of_tangent else output_at(0)

    def judge(output: Array) -> str | None:
        if not np.isfinite(output).all():
            return "its output is not finite"
        return compare("output", output[:, :, queries], exact, noise, dtype)

    return judge


def sparse_grad_out(inputs: Inputs) -> Array:
    """The output's gradient, with zeros in all but the sampled queries.

    The gradients of every key then follow from those few queries, in time linear in the length.
    """
    grad_out, queries = np.zeros_like(inputs.q), _sampled_queries(inputs.shape)
    grad_out[:, :, queries] = inputs.grad_out[:, :, queries]
    return grad_out


def gradient_judge(
    inputs: Inputs, dropout: Array | None = None, *, of_tangent: bool = False
) -> Judge:
    """Judges the whole of dq, dk and dv under `sparse_grad_out`.

    `dropout` holds the factor of each weight of the sampled queries.
    """
    gradients_at = partial(_exact_gradients, inputs, dropout)
    expected = _tangents(gradients_at) if of_tangent else gradients_at(0)

    def judge(gradients: Sequence[Array]) -> str | None:
        parts = zip(("dq", "dk", "dv"), gradients, expected, strict=True)
        faults = (compare(name, x, exact, noise, inputs.dtype) for name, x, (exact, noise) in parts)
        return next(filter(None, faults), None)

    return judge


def _exact_gradients(inputs: Inputs, dropout: Array | None, shift: float) -> list[Array]:
    shape, dtype, queries = inputs.shape, inputs.dtype, _sampled_queries(inputs.shape)
    grad_out = dtype.widen(inputs.grad_out[:, :, queries]).astype(np.float64)
    # Each array holds an exact gradient and its noise. Only a difference needs every digit.
    real = np.float64 if shift else np.float32
    dq, dk, dv = (np.zeros((2, *x.shape), real) for x in (inputs.q, inputs.k, inputs.v))
    for b, kv_head in np.ndindex(shape.batch, shape.kv_heads):
        head = _Head(inputs, b, kv_head, queries, shift)
        kept = head.weights if dropout is None else head.weights * dropout[head.rows]
        d_out = grad_out[head.rows]
        terms = kept * (d_out @ head.v.T)
        d_scores = terms - head.weights * terms.sum(axis=-1, keepdims=True)
        d_scores *= head.slopes / np.sqrt(shape.head_size)
        # The noise sums the squares of the same terms. A row's sum has the size of the output.
        output_squares = (kept @ head.v) ** 2 + kept**2 @ head.v**2
        sum_squares = (d_out**2 * output_squares).sum(axis=-1, keepdims=True)
        squares = kept**2 * (d_out**2 @ head.v.T**2) + head.weights**2 * sum_squares
        squares = squares / shape.head_size + d_scores**2

        dq[:, b, head.rows[1]][:, :, queries] = d_scores @ head.k, np.sqrt(squares @ head.k**2)
        dk[:, b, kv_head] = _sum_over_queries(d_scores, squares, head.q)
        dv[:, b, kv_head] = _sum_over_queries(kept, kept**2, d_out)
    return [dq, dk, dv]


def _sum_over_queries(pairs: Array, squares: Array, rows: Array) -> tuple[Array, Array]:
    """From [head, query, key] and [head, query, channel] to [key, channel], and its noise."""
    axes = [0, 1], [0, 1]
    return np.tensordot(pairs, rows, axes), np.sqrt(np.tensordot(squares, rows**2, axes))


def dropout_judge(inputs: Inputs) -> Judge:
    """Judges gradients under the mask that Rapt's forward pass shows, if it drops a fair share."""
    shape, share = inputs.shape, DROPOUT_OPTIONS["dropout"]
    kept = np.stack([_kept_keys(shape, int(i)) for i in _sampled_queries(shape)], axis=2)
    dropped = 1 - kept.mean()
    if abs(dropped - share) > _SIGMAS * np.sqrt(share * (1 - share) / kept.size):
        return lambda gradients: f"it drops {dropped:.1%} of the pairs"
    return gradient_judge(inputs, kept / (1 - share))


def _kept_keys(shape: Shape, query: int) -> Array:
    """For each sequence and head, the keys that this query keeps, read off equal weights."""
    q = np.zeros((shape.batch, shape.heads, 1, 1), np.float32)
    bits = np.packbits(np.eye(_PROBED_KEYS, dtype=bool), axis=-1).astype(np.float32)
    keys = np.arange(shape.kv_len)
    v = np.broadcast_to(bits[keys % _PROBED_KEYS], (shape.batch, 1, shape.kv_len, bits.shape[1]))
    options = {**DROPOUT_OPTIONS, "q_start": query + shape.kv_len - shape.q_len}
    parts = []
    for first in range(0, shape.kv_len, _PROBED_KEYS):
        probed = (keys >= first) & (keys < first + _PROBED_KEYS)
        output = rapt.attention(q, v[..., :1], v, layout="bhsd", mask=probed[None], **options)
        sums = np.rint(output[:, :, 0] * probed.sum() * (1 - options["dropout"]))
        parts.append(np.unpackbits(sums.astype(np.uint8), axis=-1))
    return np.concatenate(parts, axis=-1)[..., : shape.kv_len]


def key_weights_judge(inputs: Inputs) -> Judge:
    """A total needs every query, so only the last KV head's are judged, and the others' sums."""
    shape = inputs.shape
    exact = np.zeros(shape.kv_len)
    for queries in np.array_split(np.arange(shape.q_len), -(-shape.q_len // _QUERIES_AT_ONCE)):
        exact += _Head(inputs, -1, shape.kv_heads - 1, queries).weights.sum(axis=(0, 1))
    return lambda totals: (
        compare("total weight", totals[-1, -1], exact, 0, DType.fp32)
        or compare("sum of totals", totals.sum(-1, np.float64), exact.sum(), 0, DType.fp32)
    )


def mask_judge(shape: Shape) -> Judge:
    """Judges which blocks hold a visible pair, in the first, the middle and the last row of them.

    The answer is a function that finds those blocks, since that can take longer than the building.
    """
    last = (shape.q_len - 1) // MASK_BLOCK
    exact = {}
    for row in (0, last // 2, last):
        queries = np.arange(shape.q_len)[row * MASK_BLOCK :][:MASK_BLOCK]
        # A row of blocks may hold a hundred million pairs, so it is taken in parts.
        seen = [shape.visible_keys(few).any(axis=0) for few in np.array_split(queries, 16)]
        exact[row] = np.logical_or.reduceat(np.any(seen, 0), np.arange(0, shape.kv_len, MASK_BLOCK))

    def judge(find_blocks: Callable[[], Array]) -> str | None:
        blocks = find_blocks()
        wrong = [row for row in exact if not np.array_equal(blocks[row], exact[row])]
        return f"its blocks are wrong in row {wrong[0]}" if wrong else None

    return judge
