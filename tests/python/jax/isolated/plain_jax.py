"""Attention in plain jax.numpy, which JAX itself differentiates, and what the tests share."""

import jax
import jax.numpy as jnp
import numpy as np

B, H, HK, LQ, LK, D = 2, 4, 2, 7, 9, 8


def normal(seed, *shape, dtype=np.float64):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def qkv(dtype=np.float64, batch=(B,)):
    shapes = (LQ, H, D), (LK, HK, D), (LK, HK, D)
    return [normal(n, *batch, *shape, dtype=dtype) for n, shape in enumerate(shapes)]


def like(tree, seed):
    leaves, structure = jax.tree.flatten(tree)
    drawn = [normal(100 * seed + n, *x.shape, dtype=x.dtype) for n, x in enumerate(leaves)]
    return structure.unflatten(drawn)


def assert_close(found, expected, tolerance=1e-10):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
        np.testing.assert_allclose(x, y, tolerance, tolerance, equal_nan=False)


def _on_grid(function, scores, start):
    """function(score, b, h, p, j) for each pair."""
    b, h, i, j = (x.ravel() for x in jnp.indices(scores.shape))
    return jax.vmap(function)(scores.ravel(), b, h, i + start, j).reshape(scores.shape)


def attention(
    q, k, v, *, causal=False, window=None, q_start=None, key_mask=None, mask=None, bias=(),
    scale=None, softcap=None, alibi=None, sinks=None, score_mod=None, kept=1, return_lse=False,
):  # fmt: skip
    """`kept` multiplies the weights. Each row must see a key, or have a sink."""
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    start = k.shape[1] - q.shape[1] if q_start is None else q_start
    ahead = np.arange(k.shape[1]) - np.arange(q.shape[1])[:, None] - start
    s = jnp.einsum("bihd,bjhd->bhij", q, k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    s = s if softcap is None else softcap * jnp.tanh(s / softcap)
    s = s if alibi is None else s - alibi[:, None, None] * abs(ahead)
    s = sum(bias if isinstance(bias, (list, tuple)) else [bias], s)
    s = s if score_mod is None else _on_grid(score_mod, s, start)
    seen = (ahead <= 0) | (not causal)
    if window is not None:
        seen = seen & (-window[0] <= ahead) & (ahead <= window[1])
    if key_mask is not None:
        seen = seen & key_mask[:, None, None]
    if mask is not None:
        seen = seen & (_on_grid(lambda _, *at: mask(*at), s, start) if callable(mask) else mask)
    terms = jnp.where(seen, jnp.exp(s), 0)
    total = terms.sum(-1) + (0 if sinks is None else jnp.exp(sinks)[:, None])
    out = jnp.einsum("bhij,bjhd->bihd", terms / total[..., None] * kept, v)
    return (out, jnp.log(total)) if return_lse else out
