"""The native calls, on JAX's arrays."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rapt import _native
from rapt._api.entry import with_options_of
from rapt._arrays import is_array, is_tracer, kind_of
from rapt._calls import ATTEND, Call
from rapt._calls.operation import needs_seed
from rapt._calls.parameters import PARAMETERS, map_arrays
from rapt._errors import ArgumentError, ArgumentTypeError
from rapt.jax import _derivatives, _functions, _vmap  # noqa: F401 (rules)
from rapt.jax._operands import Operands, split
from rapt.jax._passes import FORWARD, sum_type
from rapt.masks._block_mask import BlockMask

# JAX's arrays never change, so there is no `out`.
_ATTEND = replace(ATTEND, options=tuple(key for key in ATTEND.options if key != "out"))
# These may be numbers or arrays, and so may be traced.
_MAY_BE_TRACED = ("q_start", "scale", "seed")


@with_options_of(_ATTEND)
def attention(q: Any, k: Any, v: Any, *, dropout_rate: None = None, **options: Any) -> Any:
    """`rapt.attention` as an operation of JAX's, which reads and writes XLA's buffers in place.

    It works under jit, vmap, checkpoint, scan and shard_map. It has first and second derivatives,
    from the result and the lse to q, k, v, the biases, the sinks, an array `scale` and the arrays
    that score_mod reads. The options are those of `rapt.attention` but `out`, with these changes:

    Args:
        scale: It may be a traced scalar, by which q is then multiplied in at least float32.
        seed: Dropout needs one: a key from `jax.random`, or an integer, which may be traced.
        mask: A function is called on JAX's scalars, so it may use `jax.numpy` and index arrays.
        score_mod: The same holds for it.
        dropout_rate: It is always refused. A Flax layer leaves out the arguments that its
            attention function does not name, and would otherwise lose its dropout unnoticed.
    """
    if dropout_rate is not None:
        raise ArgumentTypeError(
            "dropout_rate is given; expected dropout and seed. "
            "The attention function for a Flax layer is rapt.jax.dot_product_attention"
        )
    return attend({"q": q, "k": k, "v": v, **options})


@with_options_of(_ATTEND)
def attention_packed(
    q: Any, k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any, **options: Any
) -> Any:
    """`rapt.attention_packed`, with the options of `attention`. The offsets may be traced."""
    offsets = _stacked(cu_seqlens_q), _stacked(cu_seqlens_k)
    return attend({"q": q, "k": k, "v": v, "_offsets": offsets, **options})


def attend(call: Call) -> Any:
    out, lse, _ = attend_with_statistics(call)
    return (out, lse) if call.get("return_lse") else out


def attend_with_statistics(call: Call) -> tuple[Any, Any, Any]:
    """The result, the lse, and each row's highest score and sum, which have no derivative."""
    call = dict(call)
    scale = call.pop("scale") if is_tracer(call.get("scale")) else None
    _normalise(call)
    call = map_arrays(call, _in_types_of_jax)
    _check(call)
    call.pop("return_lse", None)
    dtype = call["q"].dtype
    if scale is not None:
        call["q"], call["scale"] = _scaled(call["q"], scale), 1.0
    start = call.get("q_start")
    is_eager = not any(map(is_tracer, jax.tree.leaves(call)))
    if is_eager and isinstance(start, int) and 0 < abs(start) < 2**31:
        # As a setting, each step of a decoding loop would be compiled anew.
        call["q_start"] = np.array(start, np.int32)
    settings, inputs = split(map_arrays(call, lambda key, _name, x: _operand(call, key, x)))
    out, lse, statistics = FORWARD(settings, Operands(inputs))
    return out if scale is None else out.astype(dtype), lse, statistics


def _stacked(value: Any) -> Any:
    """A list that holds a traced number cannot go through NumPy."""
    is_traced = isinstance(value, (list, tuple)) and any(map(is_tracer, jax.tree.leaves(value)))
    return jnp.asarray(value) if is_traced else value


def _normalise(call: Call) -> None:
    for key in call.keys() & _ATTEND.keys - {"bias", "_offsets", "window"}:
        call[key] = _stacked(call[key])
    for key in call.keys() & _ATTEND.keys - {*_MAY_BE_TRACED}:
        if PARAMETERS[key].scalar and any(map(is_tracer, jax.tree.leaves(call[key]))):
            raise ArgumentTypeError(
                f"{key} is traced; expected a Python value. Make it a static argument of jax.jit"
            )
    mask = call.pop("mask") if callable(call.get("mask")) else None
    score_mod = call.pop("score_mod", None)
    if isinstance(call.get("seed"), (jax.Array, np.ndarray)):
        call["_seed_array"] = _seed_in(call.pop("seed"))
    _ATTEND.normalise(call)

    if needs_seed(call):
        raise ArgumentError("dropout is given without seed; expected a JAX key or an integer")
    if abs(call.get("seed", 2**31)) < 2**31:
        # As a setting, each new seed would be compiled anew.
        call["_seed_array"] = np.array(call.pop("seed"), np.int32)
    if "backend" not in call and (scoped := _native.scoped_backend.get()) is not None:
        call["backend"] = scoped
    if isinstance(mask, BlockMask):
        call["mask"] = mask
    elif mask is not None:
        function = _functions.trace_mask(mask)
        call["_mask_text"], call["_mask_tables"] = function.text, list(function.tables)
    if score_mod is not None:
        in_float64 = (
            is_array(call["q"]) and _in_types_of_jax("q", "q", call["q"]).dtype == np.float64
        )
        function = _functions.trace_score(score_mod, in_float64)
        call["_score_text"], call["_score_tables"] = function.text, list(function.tables)


def _seed_in(array: Any) -> Any:
    is_raw_key = array.dtype == np.uint32 and array.shape == (2,)
    if not (is_raw_key or jnp.issubdtype(array.dtype, jax.dtypes.prng_key)):
        return array
    if not is_raw_key and array.shape:
        raise ArgumentError(f"seed holds keys of shape {array.shape}; expected one key")
    return jax.random.bits(array, (), np.uint32)


def _in_types_of_jax(_key: str, name: str, array: Any) -> Any:
    """Unless JAX's 64-bit mode is on, another library's array is narrowed to 32 bits."""
    if isinstance(array, jax.Array):
        return array
    if not isinstance(array, np.ndarray):
        kind_of(name, array).check_constant(name, array)
        return jnp.from_dlpack(array)
    kind_of(name, array).view(name, array)  # This refuses what holds no numbers, or has a mask.
    narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if narrow is not array and array.dtype.kind in "iu" and (narrow != array).any():
        raise ArgumentError(
            f"{name} holds an integer that {narrow.dtype} cannot; expected jax_enable_x64 to be set"
        )
    return narrow


def _check(call: Call) -> None:
    """C++ checks a call of the same shapes and types, with zeros for the values that JAX holds."""

    def on_host(_key: str, name: str, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return array
        if not isinstance(array.dtype, np.dtype):
            raise ArgumentTypeError(f"{name} is {array.dtype}; expected an array of numbers")
        return np.broadcast_to(np.zeros((), array.dtype), array.shape)

    zeros = map_arrays(call, on_host)
    arguments = _native.Arguments(kind_of("q", zeros["q"]).lender, ATTEND, zeros["q"], zeros)
    if "backend" in call and jax.default_backend() == "cpu":
        _native.explain(arguments)  # This also finds whether that back end can run the call.
    else:
        _native.check_call(arguments, False)


def _scaled(q: Any, scale: Any) -> Any:
    """A 16-bit q is widened, since rounding the product would be an error in every score."""
    if scale.shape or not jnp.isdtype(scale.dtype, ("real floating", "integral")):
        raise ArgumentTypeError(
            f"scale is {scale.dtype} of shape {scale.shape}; expected a real number"
        )
    return jnp.asarray(q, sum_type(q)) * scale.astype(sum_type(q))


def _operand(call: Call, key: str, array: Any) -> Any:
    if key == "_mask_tables" and is_tracer(array):
        return jax.lax.stop_gradient(array)
    if key in ("mask", "bias") and "_offsets" not in call and array.ndim < call["q"].ndim:
        # vmap can put an axis only before the batch axes, so they must be there.
        return array.reshape((1,) * (call["q"].ndim - array.ndim) + array.shape)
    return array
