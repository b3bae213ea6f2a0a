"""The passes as JAX's primitives: their types, and how they are compiled.

With f(x) = (out, lse) and J its Jacobian:

- FORWARD gives f(x), and the statistics from which the others recompute the weights.
- TANGENT gives J t, for the tangents t.
- BACKWARD gives Jᵀ g, for the cotangents g.
- HESSIAN gives the derivative of Jᵀ g along t.
- CURVATURE stands for the derivative of J t along the second tangents. No kernel computes it, but
  its transpose is HESSIAN, which is all that a gradient through a JVP needs.
"""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

from rapt._calls import ATTEND
from rapt._errors import UnsupportedError
from rapt.jax import _buffers
from rapt.jax._buffers import Launch
from rapt.jax._operands import Arrays, Operands, Settings

# It is given the settings, the operands and the places of the inputs that want gradients.
Function = Callable[[Settings, Operands, tuple[int, ...]], Arrays]
# In place of those, this tells FORWARD that other passes will read its statistics.
FOR_DERIVATIVES = (-1,)


def _varying(array: Any) -> frozenset[Any]:
    return frozenset(jax.typeof(array).manual_axis_type.varying)


def _varying_alike(arrays: Arrays) -> Arrays:
    """Under shard_map, this is what sums the gradient of an input that the devices share."""
    axes = frozenset().union(*map(_varying, arrays))
    if not axes:
        return arrays
    return [jax.lax.pcast(x, tuple(axes - _varying(x)), to="varying") for x in arrays]


class Pass:
    """A primitive whose operands are `Operands`."""

    def __init__(self, name: str, result_types: Function, compute: Function) -> None:
        def flat(function: Function) -> Callable[..., Arrays]:
            def of_leaves(*leaves: Any, settings: Settings, tree: Any, wanted: Any) -> Arrays:
                return list(function(settings, tree.unflatten(leaves), wanted))

            of_leaves.__name__ = f"rapt_{name}"
            return of_leaves

        self.primitive = Primitive(f"rapt_{name}")
        self.primitive.multiple_results = True
        self.primitive.def_abstract_eval(flat(result_types))
        self.primitive.def_impl(
            jax.jit(flat(compute), static_argnames=("settings", "tree", "wanted"))
        )
        mlir.register_lowering(self.primitive, mlir.lower_fun(flat(compute)))

    def __call__(
        self, settings: Settings, operands: Operands, wanted: tuple[int, ...] = ()
    ) -> Arrays:
        leaves, tree = jax.tree.flatten(Operands(*map(tuple, operands)))
        results: Arrays = self.primitive.bind(
            *_varying_alike(leaves), settings=settings, tree=tree, wanted=wanted
        )
        return results


def wider(a: Any, b: Any) -> Any:
    """Unlike jnp.promote_types, this works when JAX's promotion is set to be strict."""
    return max(jnp.dtype(b), jnp.dtype(a), key=lambda each: each.itemsize)


def sum_type(q: Any) -> Any:
    return wider(q.dtype, jnp.float32)


def _forward_types(settings: Settings, at: Operands, _wanted: tuple[int, ...]) -> Arrays:
    q = at.inputs[0]
    out, lse = ATTEND.results({**settings.joined(at.inputs), "return_lse": True})
    unsharded = q.sharding.update(spec=jax.sharding.PartitionSpec())
    return (
        q.update(shape=out.shape, weak_type=False),
        *[
            q.update(shape=shape, dtype=sum_type(q), weak_type=False, sharding=unsharded)
            for shape in (lse.shape, (*lse.shape, 2))
        ],
    )


def _tangent_types(_settings: Settings, at: Operands, _wanted: tuple[int, ...]) -> Arrays:
    return at.saved[:2]


def _gradient_types(_settings: Settings, at: Operands, wanted: tuple[int, ...]) -> Arrays:
    return [at.inputs[place] for place in wanted]


def _forward(settings: Settings, at: Operands, wanted: tuple[int, ...]) -> Arrays:
    types = _forward_types(settings, jax.tree.map(jax.typeof, at), wanted)
    return Launch(_buffers.attend, settings, wanted)(at, types)


def _tangent(settings: Settings, at: Operands, wanted: tuple[int, ...]) -> Arrays:
    return Launch(_buffers.push_forward, settings, wanted)(at, at.saved[:2])


def _gradients(settings: Settings, at: Operands, wanted: tuple[int, ...]) -> Arrays:
    call, (out, lse, _) = settings.joined(at.inputs), at.saved
    keys = call["k"].shape[-2 if call.get("layout") == "bhsd" else -3]

    def room_for(place: int) -> Any:
        """The gradient of a bias that is broadcast is summed in place, so it must be wide."""
        x = at.inputs[place]
        is_whole = "_offsets" not in call and x.size == math.prod(lse.shape) * keys
        is_summed = settings.keys[place] == "bias" and not is_whole
        dtype = wider(x.dtype, lse.dtype) if is_summed else x.dtype
        return jax.ShapeDtypeStruct(x.shape, dtype)

    if at.cotangents[0] is None:
        at = at._replace(cotangents=(jnp.zeros_like(out), at.cotangents[1]))
    gradients = Launch(_buffers.differentiate, settings, wanted)(at, [*map(room_for, wanted)])
    return [x.astype(at.inputs[place].dtype) for x, place in zip(gradients, wanted, strict=True)]


def refuse_curvature(*_: object) -> NoReturn:
    raise UnsupportedError(
        "attention is differentiated twice in forward mode, as by a jvp of a jvp; expected one of "
        "the two in reverse mode, as in jax.hessian, a jvp of a grad or a grad of a jvp"
    )


FORWARD = Pass("forward", _forward_types, _forward)
TANGENT = Pass("tangent", _tangent_types, _tangent)
BACKWARD = Pass("backward", _gradient_types, _gradients)
HESSIAN = Pass("hessian", _gradient_types, _gradients)
CURVATURE = Pass("curvature", _tangent_types, refuse_curvature)
PASSES = (FORWARD, TANGENT, BACKWARD, HESSIAN, CURVATURE)
