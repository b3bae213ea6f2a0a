"""Mask and score functions mean what they mean to JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import plain_jax
import pytest
from jax import lax
from plain_jax import LK, LQ, B, H, assert_close, normal, qkv

import rapt
import rapt.jax
from rapt import masks
from rapt.jax._functions import trace_mask, trace_score
from rapt.jax._primitives import RULES

GRID = [x.ravel() for x in np.mgrid[:2, :3, -4:7, :6]]
SCORES = 2 * normal(0, GRID[0].size)
SCORES[:6] = 0, 0.5, -0.5, 1.5, 2.5, -2.5
TABLE = normal(1, 3, 5)
ROWS = np.array([2, 0, 1, 1, 0])

UNARY = "sin cos tan arctan sinh cosh tanh arcsinh exp exp2 expm1 floor ceil round sign abs square"
POSITIVE = "sqrt log log2 log1p arccosh reciprocal"
ACTIVATIONS = "relu sigmoid softplus gelu silu elu hard_tanh log_sigmoid"


def mathematics(t, s, b, h, p, j):
    return [
        *(getattr(jnp, name)(s) for name in UNARY.split()),
        *(getattr(jnp, name)(1 + s * s) for name in POSITIVE.split()),
        *(f(jnp.tanh(s) / 2) for f in (jnp.arcsin, jnp.arccos, jnp.arctanh)),
        *(getattr(jax.nn, name)(s) for name in ACTIVATIONS.split()),
        *(lax.erf(s), lax.erfc(s), lax.rsqrt(1 + s * s), lax.round(s), jnp.arctan2(s, p + 0.5)),
        *(s**5, (3 + s * s) ** -2, 1.5**s, s % 0.75, jnp.fmod(s, 0.75), jnp.isfinite(1 / s)),
        *(jnp.minimum(s, p), jnp.clip(s, -1, 1), lax.clamp(-1.0, s, 1.0), -s, jnp.copy(s)),
        *(lax.stop_gradient(s), jax.checkpoint(jnp.sin)(s), s.astype(jnp.float16)),
        jax.grad(lambda x: x * x)(s),
    ]


def integers(t, s, b, h, p, j):
    narrow, unsigned = p.astype(jnp.int32), p.astype(jnp.uint32)
    return [
        *(
            p // 3,
            p % 3,
            p // -3,
            p % -3,
            lax.div(p, 3),
            lax.rem(p, 3),
            p**3,
            abs(p),
            s.astype(int),
        ),
        *(p & j, p | j, p ^ j, ~p, p << j, p >> j, lax.shift_right_logical(p, 60 * (j > 2)) % 99),
        *(narrow * 2**30, unsigned >> 3, lax.shift_right_logical(narrow, np.int32(3))),
        *(p < j, p <= j, p > j, p >= j, p == j, p != j, ~(p < j) ^ (b == h)),
        lax.cond(p < j, lambda: s, lambda: 2.0),
        lax.switch(p, [lambda: j, lambda: h, lambda: 7]),
    ]


def reads(t, s, b, h, p, j):
    rows = jnp.asarray(ROWS)
    return [
        *(t[h, j], t[h][p], t[rows[j], p], t.T[j, h], t[:, ::-1][h, j], t[1, 2] * s),
        *(jnp.cumsum(2 * t, 1)[h, j], (t * s).reshape(5, 3)[j, h], (t * s).T[::-2][h, b]),
        *((t * s)[1:, 1::2].sum(), t[h, 1:4].prod(), t[h].max(), t[h].min(), t[h].argmax()),
        *(t[h].argmin(), (rows == j).any(), (rows < j).all(), jnp.dot(t[h], t[b])),
        jnp.take(t, p, axis=1, fill_value=7)[h],
        jnp.take_along_axis(t, (rows[:3] + p)[:, None], 1, mode="clip").sum(),
        t[jnp.array([p, j]), h][b],
        jnp.stack([t[h], t[b]], 1)[j, b],
        jnp.concatenate([t[h], t[b]])[p + j],
        jnp.einsum("ab,cb,a->ca", t * s, t[:2], t[:, j])[b, h],
        lax.dynamic_slice(t, (h, p), (2, 3))[b, h],
        rapt.table(TABLE)[h, j % 5],
        masks.window(2, 1)(b, h, p, j) & masks.documents(np.arange(12) // 3)(b, h, abs(p), j),
    ]


def loops(t, s, b, h, p, j):
    edges = jnp.array([-1, 0, 0.5, 0.5, jnp.nan])
    last, steps = lax.scan(lambda c, x: (jnp.sin(c) + x, c * x), s, t[h], reverse=True)
    return [
        *(jnp.searchsorted(jnp.array([0, 2, 2, 5]), p, side=side) for side in ("left", "right")),
        *(jnp.searchsorted(edges, jnp.log(s), side=side) for side in ("left", "right")),
        *(last, steps[j], lax.fori_loop(0, 3, lambda n, x: jnp.tanh(x) + n, s)),
    ]


@pytest.mark.parametrize("family", [mathematics, integers, reads, loops])
def test_each_operation_gives_what_jax_does(family):
    table = jnp.asarray(TABLE)

    expected = jax.jit(jax.vmap(lambda *arguments: family(table, *arguments)))(SCORES, *GRID)

    # One trace serves them all, as the sequence's number chooses among them.
    def function(s, number, h, p, j):
        results = family(table, s, number % 2, h, p, j)
        return lax.select_n((number // 2).astype(jnp.int32), *(x.astype(float) for x in results))

    traced = trace_score(function, True)
    for n, values in enumerate(expected):
        found = traced(SCORES, GRID[0] + 2 * n, *GRID[1:])
        np.testing.assert_allclose(found, np.float64(values), 1e-12, 1e-12, err_msg=f"item {n}")


def test_floored_division_is_one_operation():
    found = trace_mask(lambda b, h, p, j: p // 64 == j % 3).text
    assert found == rapt._trace.trace_mask(lambda b, h, p, j: p // 64 == j % 3).text


def test_the_manual_lists_every_primitive(request):
    page = (request.config.rootpath / "docs" / "jax.md").read_text(encoding="utf-8")
    assert [name for name in RULES if f"`{name}`" not in page] == []


@jax.custom_jvp
def rounded(x):
    return jnp.round(x)


rounded.defjvp(lambda x, t: (rounded(*x), jnp.cos(*x) * t[0]))


def test_a_custom_jvp_gives_both_derivatives():
    def program(attention):
        def loss(x):
            def score_mod(s, b, h, p, j):
                return rounded(s * x[1][h]) + jax.nn.softplus(s) * abs(x[1][b]) + jax.nn.relu(s)

            return jnp.sin(attention(x[0], *qkv()[1:], score_mod=score_mod)).sum()

        x = [qkv()[0], np.array([0.0, 0.5, -1, 2])]
        return jax.jit(lambda x: jax.jvp(jax.grad(loss), [x], [plain_jax.like(x, 1)]))(x)

    assert_close(program(rapt.jax.attention), program(plain_jax.attention))


def test_masks_join_tracers_and_functions_of_jax(in_32_bits):
    ids = np.array([[0] * 4 + [1] * 5, [0] * 6 + [1] * 3])

    @jax.jit
    def found(ids, reach, lengths):
        def near(b, h, p, j):
            return jnp.abs(p - j) <= reach + h

        mask = masks.documents(ids) & near & masks.window(None, reach) | ~(
            masks.padding(lengths) | near
        )
        return rapt.jax.attention(*qkv(np.float32), mask=mask)

    b, h, p, j = np.ogrid[:B, :H, LK - LQ : LK, :LK]
    near = abs(p - j) <= 1 + h
    seen = (ids[b, p] == ids[b, j]) & near & (j - p <= 1) | ~((j < np.array([7, 8])[b]) | near)
    assert_close(found(ids, 1, np.array([7, 8])), rapt.attention(*qkv(np.float32), mask=seen), 1e-6)


def test_a_function_is_read_afresh_at_each_call():
    reach = 1

    def mask(b, h, p, j):
        return p - j < reach

    for reach in (1, 3):  # noqa: B007 (the mask reads it)
        assert_close(rapt.jax.attention(*qkv(), mask=mask), rapt.attention(*qkv(), mask=mask))


def test_a_function_may_use_numpy():
    def score_mod(s, b, h, p, j):
        return np.tanh(s) * rapt.table(TABLE)[b, h]

    found = jax.jit(lambda x: rapt.jax.attention(*x, score_mod=score_mod))(qkv())
    assert_close(found, rapt.attention(*qkv(), score_mod=score_mod))


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))


@pytest.mark.parametrize(
    ("score_mod", "words"),
    [
        (lambda s, b, h, p, j: s if p > j else 0.0, r"(?s)jnp\.where.*s if p > j"),
        (lambda s, b, h, p, j: s * TABLE[b, h], r"rapt\.table"),
        (lambda s, b, h, p, j: lax.lgamma(s), r"lgamma .*docs/jax\.md"),
        (lambda s, b, h, p, j: reversed_gradient(s), r"jax\.custom_jvp"),
        (lambda s, b, h, p, j: lax.fori_loop(0, 999, lambda _, x: x * x, s), "999 steps"),
        (lambda s, b, h, p, j: p > j, "returns bool"),
        (lambda s, b, h, p, j: None, "returns NoneType"),
        (lambda s, b, h, p, j: s * jnp.ones(2), "shape"),
        (lambda b, h, p, j: p, "takes other arguments"),
    ],
)
def test_what_cannot_be_traced_is_refused_with_the_way_out(score_mod, words):
    with pytest.raises(rapt.Error, match=words):
        jax.eval_shape(lambda x: rapt.jax.attention(*x, score_mod=score_mod), qkv())


@pytest.mark.parametrize(
    "mask", [lambda b, h, p, j: jnp.abs(p - j) < 3, lambda b, h, p, j: jnp.asarray(ROWS)[j] > 0]
)
def test_the_native_tracer_sends_a_function_of_jax_here(mask):
    with pytest.raises(rapt.UnsupportedError, match=r"(?s)rapt\.jax\.attention.*jnp\."):
        rapt.block_mask(mask, 5, 5)


def test_traced_lengths_of_documents_are_refused_with_the_way_out():
    with pytest.raises(rapt.ArgumentTypeError, match="expected ids"):
        jax.eval_shape(lambda lengths: masks.documents(lengths=lengths), ROWS)
