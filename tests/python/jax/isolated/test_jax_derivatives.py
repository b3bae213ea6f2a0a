"""Each derivative, alone and under other transformations, against JAX's own of plain attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import plain_jax
import pytest
from plain_jax import LK, LQ, B, H, assert_close, like, normal, qkv

import rapt
import rapt.jax

INPUTS = dict(zip("qkv", qkv(), strict=True)) | {
    "full": normal(3, B, H, LQ, LK),
    "shared": normal(4, LQ, LK),
    "sinks": normal(5, H),
    "scale": np.array(0.3),
    "table": normal(6, H, LQ + LK + 2),
}
DIRECTION = like(INPUTS, 1)


def with_every_option(attention):
    def function(x):
        return attention(
            x["q"], x["k"], x["v"], bias=[x["full"], x["shared"]], sinks=x["sinks"],
            scale=x["scale"], softcap=4.0, alibi=np.linspace(0.1, 0.4, H), causal=True,
            window=(5, 0), key_mask=normal(7, B, LK) > -1, mask=lambda b, h, p, j: p - j != h,
            score_mod=lambda s, b, h, p, j: s * jnp.cos(jnp.asarray(x["table"])[h, p - j + LQ]),
            return_lse=True,
        )  # fmt: skip

    return function


def loss_of(function):
    return lambda x: sum(jnp.sin(y).sum() for y in jax.tree.leaves(function(x)))


def jvp(function, direction=DIRECTION):
    return lambda x: jax.jvp(function, (x,), (direction,))[1]


def grad(function):
    return jax.grad(loss_of(function))


def assert_agree(program, *arguments, tolerance=1e-10):
    """`program` is given an attention function, and gives the function to compare."""
    found = jax.jit(program(rapt.jax.attention))(*arguments)
    assert_close(found, jax.jit(program(plain_jax.attention))(*arguments), tolerance)


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda f: lambda x: (f(x), jvp(f)(x), grad(f)(x)), id="first order"),
        pytest.param(lambda f: jvp(grad(f)), id="jvp of grad"),
        pytest.param(lambda f: grad(grad(f)), id="grad of grad"),
        pytest.param(lambda f: grad(jvp(f)), id="grad of jvp"),
    ],
)
def test_derivatives_reach_every_input_from_both_results(transform):
    assert_agree(lambda attention: transform(with_every_option(attention)), INPUTS)


X = normal(0, 1, 3, 1, 2)
T = normal(1, 1, 3, 1, 2)


def layer(attention):
    return lambda x: attention(x, 2 * x, x * x, causal=True)


def scanned(f):
    return lambda x: jax.lax.scan(lambda y, _: (jax.checkpoint(f)(y), None), x, length=2)[0]


def hvp(f, x, t):
    return jvp(grad(f), t)(x)


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda f: jax.hessian(loss_of(f)), id="hessian"),
        pytest.param(lambda f: jax.jacrev(jax.jacfwd(loss_of(f))), id="jacrev of jacfwd"),
        pytest.param(lambda f: jax.jacrev(jax.jacrev(f)), id="jacrev of jacrev"),
        pytest.param(lambda f: jvp(grad(scanned(f)), T), id="jvp of grad of scan"),
        pytest.param(lambda f: grad(grad(scanned(f))), id="grad of grad of scan"),
        pytest.param(lambda f: grad(jvp(scanned(f), T)), id="grad of jvp of scan"),
        pytest.param(lambda f: lambda x: grad(lambda y: jvp(f, y)(y))(x), id="tangent that moves"),
        pytest.param(lambda f: lambda x: grad(lambda t: hvp(f, x, t))(T), id="hvp by its vector"),
    ],
)
def test_transformations_compose(transform):
    assert_agree(lambda attention: transform(layer(attention)), X)


def test_entries_that_run_in_turn_have_second_derivatives():
    def program(attention):
        reading_b = layer(functools.partial(attention, mask=lambda b, h, p, j: j >= b))
        return jax.jacrev(jax.jacfwd(lambda x: reading_b(x).sum()))

    assert_agree(program, X)


def test_derivatives_need_no_jit():
    found = hvp(layer(rapt.jax.attention), X, T)
    assert_close(found, jax.jit(jvp(grad(layer(plain_jax.attention)), T))(X))


def test_the_lse_alone_has_a_gradient():
    assert_agree(lambda a: grad(lambda x: a(*x, return_lse=True)[1]), qkv())


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: grad(grad(grad(f))),
        lambda f: jvp(jvp(grad(f), T), T),
        lambda f: grad(grad(jvp(f, T))),
        lambda f: grad(jvp(jvp(f, T), T)),
    ],
)
def test_a_third_derivative_is_refused(transform):
    with pytest.raises(rapt.UnsupportedError, match="third time"):
        jax.jit(transform(layer(rapt.jax.attention)))(X)


def test_a_jvp_of_a_jvp_is_refused_with_the_way_out():
    with pytest.raises(rapt.UnsupportedError, match=r"jax\.hessian"):
        jax.jit(jvp(jvp(layer(rapt.jax.attention), T), T))(X)


def test_a_derivative_for_alibi_is_refused():
    with pytest.raises(rapt.UnsupportedError, match="alibi"):
        jax.eval_shape(grad(lambda slopes: rapt.jax.attention(*qkv(), alibi=slopes)), np.ones(H))


def passes_of(function, *arguments):
    """The name of each of Rapt's equations, and how many operands and results it has."""
    equations = jax.make_jaxpr(function)(*arguments).eqns
    found = [(e.primitive.name, len(e.invars), len(e.outvars)) for e in equations]
    return [each for each in found if each[0].startswith("rapt")]


def test_a_derivative_that_is_zero_or_unwanted_is_no_array():
    q, k, v = qkv()

    def of_k(k):
        return rapt.jax.attention(q, k, v)

    forward, tangent, backward = (
        ("rapt_forward", 3, 3),
        ("rapt_tangent", 7, 2),
        ("rapt_backward", 7, 1),
    )
    assert passes_of(jvp(of_k, k), k) == [forward, tangent]
    assert passes_of(grad(of_k), k) == [forward, backward]
    names = [name for name, *_ in passes_of(jvp(grad(of_k), k), k)]
    assert names.count("rapt_tangent") == names.count("rapt_hessian") == 1


def test_every_pass_replays_the_dropout_of_a_traced_key():
    q, k, v = qkv()

    def dropping(key):
        return lambda x: rapt.jax.attention(*x, dropout=0.4, seed=key)

    def passes(f):
        return f([q, k, v]), jvp(grad(jax.checkpoint(f)), like([q, k, v], 2))([q, k, v])

    # With equal weights and one channel for each key, the result shows which pairs are kept.
    probe = [0 * q, 0 * k, np.broadcast_to(np.eye(LK)[:, None], (*k.shape[:-1], LK))]
    kept_by = jax.jit(lambda key: dropping(key)(probe).swapaxes(1, 2) * LK)
    kept = kept_by(jax.random.key(1))
    assert 0.3 < np.mean(kept == 0) < 0.5
    assert (kept == kept_by(jax.random.PRNGKey(1))).all()
    assert (kept != kept_by(jax.random.key(2))).any()
    found = jax.jit(lambda key: passes(dropping(key)))(jax.random.key(1))
    assert_close(found, jax.jit(lambda: passes(lambda x: plain_jax.attention(*x, kept=kept)))())


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_derivatives_keep_their_types(dtype, in_32_bits):
    x = [*qkv(dtype), normal(3, LQ, LK, dtype=dtype), np.array(0.3, dtype)]
    t, g = like(x, 1), like(x[0], 2)

    def passes(attention, x, t, g):
        def f(x):
            return attention(*x[:3], bias=x[3], scale=x[4])

        return jvp(f, t)(x), jax.vjp(f, x)[1](g)

    found = jax.jit(passes, static_argnums=0)(rapt.jax.attention, x, t, g)
    wide = jax.tree.map(np.float32, (x, t, g))
    expected = jax.jit(passes, static_argnums=0)(plain_jax.attention, *wide)
    for own, exact in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert own.dtype == dtype
        error = np.abs(np.float32(own) - np.asarray(exact)).max()
        assert error <= 4 * float(jnp.finfo(dtype).eps) * np.abs(exact).max()
