"""`jax.nn.dot_product_attention`, which is also the attention function of Flax's layers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rapt import _scalars, masks
from rapt._calls import Call
from rapt._errors import ArgumentError, ArgumentTypeError, UnsupportedError
from rapt.jax._attention import attend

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
    rank = max(query.ndim, 4)
    q, k, v = (_with_rank(x.astype(dtype), rank) for x in (query, key, value))

    call: Call = {"q": q, "k": k, "v": v, "scale": scale, "causal": is_causal, "q_start": 0}
    call["return_lse"] = True
    call["bias"] = [] if bias is None else [_with_rank(_as_floats(bias), rank)]
    if mask is not None:
        mask = _with_rank(mask, rank)
        call["mask"] = mask if deterministic is None else mask.astype(bool)
    if key_value_seq_lengths is not None:
        call["key_mask"] = _within("key_value_seq_lengths", key_value_seq_lengths, k)
    if local_window_size is not None:
        _add_window(call, local_window_size)

    rate = 0.0 if deterministic else _scalars.real("dropout_rate", dropout_rate)
    out, lse = _with_dropout(call, rate, dropout_rng, broadcast_dropout) if rate else attend(call)
    lse = jax.lax.stop_gradient(lse).swapaxes(-1, -2)
    is_empty = lse == -jnp.inf
    if k.shape[-3] and not call.keys().isdisjoint(("mask", "key_mask", "window")):
        out = jnp.where(is_empty[..., None], _mean_for_each_head(v, q.shape[-2]), out)
    if query_seq_lengths is not None:
        exists = _within("query_seq_lengths", query_seq_lengths, q)[..., None]
        out, is_empty = jnp.where(exists[..., None], out, 0), is_empty | ~exists
    out = out.reshape(*query.shape[:-1], out.shape[-1])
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


def _within(name: str, lengths: Any, tokens: Any) -> Any:
    """Which of the tokens lie within their sequence's length."""
    lengths = jnp.asarray(lengths)
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise ArgumentTypeError(f"{name} is {lengths.dtype}; expected integers")
    if lengths.shape != tokens.shape[:-3]:
        raise ArgumentError(f"{name} has shape {lengths.shape}; expected {tokens.shape[:-3]}")
    return _with_rank(jnp.arange(tokens.shape[-3]), lengths.ndim + 1) < lengths[..., None]


def _add_window(call: Call, size: Any) -> None:
    sides = tuple(size) if isinstance(size, (tuple, list)) or np.ndim(size) else (size, size)
    if len(sides) != 2:
        raise ArgumentError(f"local_window_size is {size!r}; expected one size or (left, right)")
    if all(isinstance(side, (int, np.integer)) and side >= 0 for side in sides):
        call["window"] = sides
        return

    # Rapt's own window takes no side that is negative or traced.
    def window(_b: Any, _h: Any, p: Any, j: Any) -> Any:
        return (p - j <= sides[0]) & (j - p <= sides[1])

    call["mask"] = masks.from_dense(call["mask"]) & window if "mask" in call else window


def _with_dropout(call: Call, rate: float, key: Any, is_shared: bool) -> tuple[Any, Any]:
    if not 0 <= rate <= 1:
        raise ArgumentError(f"dropout_rate is {rate}; expected a probability from 0 to 1")
    if key is None:
        raise ArgumentError("dropout_rate is given without dropout_rng; expected a key")
    if not is_shared:
        out, lse = attend({**call, "dropout": rate, "seed": key})
        return out, lse

    # To drop weights is to attend to the rest alone, and scale by the share that those had.
    _, lse = attend({**call, "v": jnp.zeros_like(call["v"][..., :1])})
    is_kept = jax.random.bernoulli(key, 1 - rate, (call["q"].shape[-3], call["k"].shape[-3]))
    hiding = jnp.where(is_kept, 0, -jnp.inf).astype(jnp.bfloat16)
    out, kept_lse = attend({**call, "bias": [*call["bias"], hiding]})
    share = jnp.exp(kept_lse - jnp.where(lse == -jnp.inf, 0, lse))
    factor = share.swapaxes(-1, -2)[..., None] * (1 / (1 - rate) if rate < 1 else 0)
    return (out.astype(factor.dtype) * factor).astype(out.dtype), lse


def _mean_for_each_head(v: Any, heads: int) -> Any:
    return jnp.repeat(v.mean(-3, keepdims=True), heads // v.shape[-2], axis=-2)
