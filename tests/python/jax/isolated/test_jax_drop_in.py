"""dot_product_attention against jax.nn's, and in Flax's layers against their own function."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from plain_jax import HK, LK, LQ, B, H, assert_close, normal, qkv

import rapt
from rapt.jax import attention, dot_product_attention

pytestmark = pytest.mark.usefixtures("in_32_bits")

TOLERANCE = 2e-5
MASK = normal(3, B, 1, LQ, LK) > 0
MASK[0, 0, 2] = False


def test_the_signature_begins_with_that_of_jax():
    def plain(function):
        parameters = inspect.signature(function).parameters.values()
        return [(each.name, each.kind, each.default) for each in parameters]

    theirs = plain(jax.nn.dot_product_attention)
    assert plain(dot_product_attention)[: len(theirs)] == theirs


@pytest.mark.parametrize(
    ("batch", "fixed", "traced"),
    [
        ((B,), {"is_causal": True, "implementation": "xla"}, {"scale": 0.2}),
        ((), {"scale": 0.5}, {"bias": normal(4, H, 1, LK), "mask": MASK[0]}),
        ((B,), {"local_window_size": 2}, {"bias": np.arange(LK)}),
        (
            (B,),
            {"local_window_size": (1, 3), "is_causal": True},
            {"query_seq_lengths": np.array([3, LQ]), "key_value_seq_lengths": np.array([LK, 2])},
        ),
        ((B,), {"local_window_size": (3, -1), "is_causal": None}, {"scale": np.ones(1)}),
        ((), {"scale": normal(5, HK, LQ, 1)}, {"key_value_seq_lengths": np.array([4])}),
        ((B,), {}, {"local_window_size": (2, 1), "mask": MASK}),
        ((), {"local_window_size": (3, -1)}, {"mask": MASK[0]}),
    ],
)
def test_results_and_gradients_are_those_of_jax(batch, fixed, traced):
    def both_passes(function):
        def loss(x, traced):
            out, residual = function(*x, **fixed, **traced, return_residual=True)
            return jnp.sin(out).sum() + jnp.tanh(residual).sum(), (out, residual)

        return jax.jit(jax.grad(loss, has_aux=True))(qkv(np.float32, batch), traced)

    with jax.numpy_rank_promotion("raise"):
        found = both_passes(dot_product_attention)
    assert_close(found, both_passes(jax.nn.dot_product_attention), TOLERANCE)


@pytest.mark.parametrize(
    "options",
    [
        {"implementation": "abacus"},
        {"mask": np.zeros((LQ, LK))},
        {"query_seq_lengths": np.ones(B)},
        {"key_value_seq_lengths": np.ones(B + 1, int)},
        {"local_window_size": (1, 2, 3)},
        {"scale": np.ones(LK)},
        {"dropout_rate": 0.1},
        {"dropout_rate": 1.5, "dropout_rng": np.zeros(2, np.uint32)},
        {"qk_attn_weights_einsum": jnp.einsum},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_argument_is_refused_by_name(options):
    with pytest.raises(rapt.Error, match=next(iter(options))):
        jax.eval_shape(functools.partial(dot_product_attention, **options), *qkv())


TOKENS = normal(0, 2, B, LQ, 16, dtype=np.float32)
KEY = np.array([0, 5], np.uint32)


def linen_layer(function, **options):
    layer = linen.MultiHeadDotProductAttention(H, attention_fn=function, **options)
    shapes = jax.eval_shape(layer.clone(attention_fn=linen.dot_product_attention).init, KEY, TOKENS)
    return layer, jax.tree.map(lambda x: normal(1, *x.shape, dtype=x.dtype) / 4, shapes)


@pytest.mark.parametrize("is_training", [False, True])
def test_a_linen_layer_keeps_its_mask_and_its_very_dropout(is_training):
    def both_passes(function):
        layer, weights = linen_layer(function, dropout_rate=0.4, deterministic=not is_training)

        def loss(weights):
            exists = np.broadcast_to(np.arange(LQ) < 5, TOKENS.shape[:-1])
            mask = linen.make_attention_mask(exists, exists)
            out = layer.apply(weights, TOKENS, mask=mask, dropout_rng=KEY)
            return jnp.sin(out).mean(), out

        return jax.jit(jax.grad(loss, has_aux=True))(weights)

    expected = both_passes(linen.dot_product_attention)
    assert_close(both_passes(dot_product_attention), expected, TOLERANCE)


def test_shared_dropout_is_exact_in_a_row_that_a_large_bias_hides():
    q, k, v = qkv(np.float32)
    options = {"bias": np.where(MASK, 0, -1e9), "dropout_rate": 0.4, "dropout_rng": KEY}

    def both_passes(function):
        def loss(x):
            out = function(*x, **options)
            return jnp.sin(out).sum(), out

        return jax.jit(jax.grad(loss, has_aux=True))((q[:, :, :HK], k, v))

    expected = both_passes(linen.dot_product_attention)
    assert_close(both_passes(dot_product_attention), expected, TOLERANCE)


def test_16_bit_sequences_under_vmap_are_neither_copied_nor_promoted():
    x = jax.ShapeDtypeStruct((2, 256, 4, 64), jnp.bfloat16)
    with jax.numpy_dtype_promotion("strict"):
        compiled = jax.jit(jax.vmap(dot_product_attention)).lower(x, x, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.size


def test_dropout_that_is_not_broadcast_is_the_native_one():
    x = qkv(np.float32)
    options = {"dropout_rate": 0.4, "dropout_rng": KEY, "broadcast_dropout": False}
    found = jax.jit(functools.partial(dot_product_attention, **options))(*x)
    assert_close(
        found, jax.jit(functools.partial(attention, q_start=0, dropout=0.4, seed=KEY))(*x), 0
    )


def test_a_linen_layer_passes_nothing_that_would_be_left_out():
    passed = {}

    @functools.wraps(linen.dot_product_attention)
    def recording(query, key, value, **keywords):
        passed.update(keywords)
        return query

    layer, weights = linen_layer(recording)
    jax.eval_shape(layer.apply, weights, TOKENS)
    assert {"mask", "dropout_rate"} <= passed.keys()
    assert passed.keys() <= inspect.signature(dot_product_attention).parameters.keys()


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (attention, {}, r"rapt\.jax\.dot_product_attention"),
        (dot_product_attention, {"sow_weights": True}, "sow_weights"),
    ],
)
def test_a_linen_layer_is_told_what_it_cannot_have(function, options, words):
    layer, weights = linen_layer(function)
    with pytest.raises(rapt.Error, match=words):
        jax.eval_shape(functools.partial(layer.apply, **options), weights, TOKENS)


def test_an_nnx_layer_trains_and_decodes_as_with_its_own_function():
    @functools.partial(jax.jit, static_argnums=0)
    def results(function):
        def initial(_key, shape, dtype):
            return jnp.asarray(normal(1, *shape) / 4, dtype)

        layer = nnx.MultiHeadAttention(
            H, 16, num_kv_heads=2, dropout_rate=0.3, attention_fn=function, kernel_init=initial,
            rngs=nnx.Rngs(0),
        )  # fmt: skip
        trained = layer(TOKENS[0], is_causal=True, decode=False, deterministic=False)
        layer.init_cache(TOKENS[0].shape)
        steps = [layer(TOKENS[0, :, n : n + 1], decode=True, deterministic=True) for n in range(2)]
        return trained, steps

    assert_close(results(dot_product_attention), results(nnx.dot_product_attention), TOLERANCE)
