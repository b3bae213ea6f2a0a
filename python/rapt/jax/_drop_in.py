"""`jax.nn.dot_product_attention`, which is also the attention function of Flax's layers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rapt import _scalars, masks
from rapt._arrays import is_tracer
from rapt._calls import Call
from rapt._errors import ArgumentError, ArgumentTypeError, UnsupportedError
from rapt.jax._attention import attend, attend_with_statistics
from rapt.jax._passes import sum_type

# The score that jax.nn gives to a hidden key, and so the lse of a row that sees none.
_HIDDEN_SCORE = -0.7 * float(np.finfo(np.float32).max)


def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    scale: Any = None,
    is_causal: bool = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    local_window_size: Any = None,
    implementation: str | None = None,
    return_residual: bool = False,
    dropout_rate: float = 0.0,
    dropout_rng: Any = None,
    broadcast_dropout: bool = True,
    deterministic: bool | None = None,
    dtype: Any = None,
    precision: Any = None,
    force_fp32_for_softmax: bool = False,
    module: Any = None,
    qk_attn_weights_einsum: Callable[..., Any] | None = None,
    attn_weights_value_einsum: Callable[..., Any] | None = None,
) -> Any:
    """`jax.nn.dot_product_attention`, in memory linear in the lengths.

    It keeps that function's conventions. `is_causal` and the window align the first query with the
    first key. A row that sees no key gives the mean of the values, and one past its sequence's
    length gives zeros. The residual is the lse, (B, T, N), and has no derivative. Rapt's kernels
    serve every `implementation`.

    The arguments from `dropout_rate` on are those that Flax's layers pass. Each is named, since a
    Linen layer leaves out any that is not.

    Args:
        broadcast_dropout: Drop the same weights in every sequence and head, and the very ones that
            Flax would. That takes two passes and a (T, S) array. With False, dropout is fused.
        deterministic: True turns dropout off. If it is given at all, as a layer always does, the
            mask may hold numbers, of which 0 hides.
        dtype: The type to which query, key and value are cast. By default, their common one.
        precision: Any is met, since sums and the softmax are in at least float32.
        force_fp32_for_softmax: The same holds for it.
        module: It is refused, as are both einsums: the weights are never in memory.
    """
    del precision, force_fp32_for_softmax
    _refuse(
        module=module,
        qk_attn_weights_einsum=qk_attn_weights_einsum,
        attn_weights_value_einsum=attn_weights_value_einsum,
    )
    if implementation not in (None, "xla", "cudnn"):
        raise ArgumentError(f"implementation is {implementation!r}; expected 'xla' or 'cudnn'")
    query, key, value = map(jnp.asarray, (query, key, value))
    dtype = jnp.result_type(query, key, value) if dtype is None else dtype
    # No axis is added without need, since under vmap that can make XLA copy an array.
    rank = max(3, *(jnp.asarray(x).ndim for x in (query, key, value, bias, mask) if x is not None))
    q, k, v = (_with_rank(x.astype(dtype), rank) for x in (query, key, value))

    call: Call = {"q": q, "k": k, "v": v, "scale": scale, "q_start": 0, "return_lse": True}
    call["causal"] = is_causal if is_tracer(is_causal) else bool(is_causal)
    if isinstance(scale, (jax.Array, np.ndarray)) and scale.ndim:
        call["q"], call["scale"] = _scaled_by_row(q, k, scale), 1.0
    call["bias"] = [] if bias is None else [_with_rank(_as_floats(bias), rank)]
    if mask is not None:
        mask = _with_rank(mask, rank)
        call["mask"] = mask if deterministic is None else mask.astype(bool)
    if key_value_seq_lengths is not None:
        call["key_mask"] = _within("key_value_seq_lengths", key_value_seq_lengths, k)
    if local_window_size is not None:
        _add_window(call, local_window_size)

    rate = 0.0 if deterministic else _scalars.real("dropout_rate", dropout_rate)
    kept = _add_dropout(call, rate, dropout_rng, broadcast_dropout) if rate else None
    out, lse = attend(call) if kept is None else _attend_to_kept(call, kept)
    lse = jax.lax.stop_gradient(lse).swapaxes(-1, -2)
    is_empty = lse == -jnp.inf
    if k.shape[-3] and not call.keys().isdisjoint(("mask", "key_mask", "window")):
        mean = _mean(v.astype(out.dtype), kept, is_empty)
        out = jnp.where(is_empty[..., None], mean.repeat(q.shape[-2] // v.shape[-2], -2), out)
    if kept is not None and rate < 1:
        out = out / (1 - rate)
    if query_seq_lengths is not None:
        exists = _within("query_seq_lengths", query_seq_lengths, q)[..., None]
        out, is_empty = jnp.where(exists[..., None], out, 0), is_empty | ~exists
    out = out.astype(dtype).reshape(*query.shape[:-1], out.shape[-1])
    if not return_residual:
        return out
    return out, jnp.where(is_empty, _HIDDEN_SCORE, lse).astype(dtype).reshape(query.shape[:-1])


def _refuse(**arguments: Any) -> None:
    for name, argument in arguments.items():
        if argument is not None:
            raise UnsupportedError(
                f"{name} is given, but Rapt never holds the weights that it asks for; expected "
                "None. For sow_weights or an einsum of your own, use Flax's attention function"
            )


def _with_rank(array: Any, rank: int) -> Any:
    array = jnp.asarray(array)
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


def _as_floats(bias: Any) -> Any:
    bias = jnp.asarray(bias)
    return bias.astype(jnp.float32) if jnp.isdtype(bias.dtype, ("bool", "integral")) else bias


def _scaled_by_row(q: Any, k: Any, scale: Any) -> Any:
    """jax.nn broadcasts an array over the scores of each KV head, which are (B, K, T, S)."""
    rows = (*q.shape[:-3], k.shape[-2], q.shape[-3], 1)
    factor = _with_rank(scale, q.ndim)
    if factor.ndim > q.ndim and factor.shape[0] == 1:
        factor = factor[0]
    if factor.ndim > q.ndim or any(
        n not in (1, m) for n, m in zip(factor.shape, rows, strict=True)
    ):
        raise ArgumentError(
            f"scale has shape {scale.shape}; expected one that broadcasts to {rows}. "
            "For a scale that differs between keys, give rapt.jax.attention a score_mod"
        )
    factor = jnp.broadcast_to(factor, rows).swapaxes(-2, -3).repeat(q.shape[-2] // k.shape[-2], -2)
    return q.astype(sum_type(q)) * factor.astype(sum_type(q))


def _within(name: str, lengths: Any, tokens: Any) -> Any:
    """Which of the tokens lie within their sequence's length."""
    lengths = jnp.asarray(lengths)
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise ArgumentTypeError(f"{name} is {lengths.dtype}; expected integers")
    if lengths.shape == (1,) and tokens.ndim == 3:
        lengths = lengths[0]
    if lengths.shape != tokens.shape[:-3]:
        raise ArgumentError(f"{name} has shape {lengths.shape}; expected {tokens.shape[:-3]}")
    return _with_rank(jnp.arange(tokens.shape[-3]), lengths.ndim + 1) < lengths[..., None]


def _add_window(call: Call, size: Any) -> None:
    sides = tuple(size) if isinstance(size, (tuple, list)) or np.ndim(size) else (size, size)
    if len(sides) != 2:
        raise ArgumentError(f"local_window_size is {size!r}; expected one size or (left, right)")
    if all(isinstance(side, (int, np.integer)) and side >= 0 for side in sides):
        call["window"] = tuple(map(int, sides))
        return

    # Rapt's own window takes no side that is negative or traced.
    def window(_b: Any, _h: Any, p: Any, j: Any) -> Any:
        return (p - j <= sides[0]) & (j - p <= sides[1])

    mask = call.get("mask")
    call["mask"] = window if mask is None else masks.from_dense(_with_rank(mask, 4)) & window


def _add_dropout(call: Call, rate: float, key: Any, is_shared: bool) -> Any:
    """Returns the pairs that are kept if every sequence and head shares them, or else None."""
    if not 0 <= rate <= 1:
        raise ArgumentError(f"dropout_rate is {rate}; expected a probability from 0 to 1")
    if key is None:
        raise ArgumentError("dropout_rate is given without dropout_rng; expected a key")
    if is_shared:
        return jax.random.bernoulli(key, 1 - rate, (call["q"].shape[-3], call["k"].shape[-3]))
    call["dropout"], call["seed"] = rate, key
    return None


def _attend_to_kept(call: Call, kept: Any) -> tuple[Any, Any]:
    """To drop weights is to attend to the rest alone, and scale by the share that those had."""
    _, lse, whole = attend_with_statistics({**call, "v": jnp.zeros_like(call["v"][..., :1])})
    hiding = jnp.where(kept, 0, -jnp.inf).astype(jnp.bfloat16)
    out, kept_lse, part = attend_with_statistics({**call, "bias": [*call["bias"], hiding]})
    keeps_any = kept_lse != -jnp.inf  # Any other row is zeros, whatever its share.
    # Beside a large score, an lse rounds the sum away. So the statistics give the share's value,
    # and the lses only its derivatives.
    part, whole = (jnp.where(keeps_any[..., None], x, 1) for x in (part, whole))
    share = jnp.exp(part[..., 0] - whole[..., 0]) * part[..., 1] / whole[..., 1]
    logarithm = jnp.where(keeps_any, kept_lse, 0) - jnp.where(keeps_any, lse, 0)
    share *= jnp.exp(logarithm - jax.lax.stop_gradient(logarithm))
    return out.astype(share.dtype) * share.swapaxes(-1, -2)[..., None], lse


def _mean(v: Any, kept: Any, is_wanted: Any) -> Any:
    """What equal weights give, of which dropout leaves those that are kept."""
    if kept is None:
        return v.mean(-3, keepdims=True)

    def product() -> Any:
        weights = kept.astype(v.dtype)
        return jnp.einsum("ij,...jhd->...ihd", weights, v, precision="highest") / v.shape[-3]

    zeros = jnp.zeros_like(v, shape=(*v.shape[:-3], len(kept), *v.shape[-2:]))
    return jax.lax.cond(is_wanted.any(), product, lambda: zeros)
