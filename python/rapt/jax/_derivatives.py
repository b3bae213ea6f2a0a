"""The derivative and the transpose of each pass, in terms of the others.

`saved` and `pushed` follow from a pass's other operands, and its kernel accounts for how they move
with those. So they get no cotangent, and their tangents serve only to spare a TANGENT pass.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
from jax.interpreters import ad

from rapt._errors import UnsupportedError
from rapt.jax._operands import Arrays, Operands, Settings
from rapt.jax._passes import (
    BACKWARD,
    CURVATURE,
    FOR_DERIVATIVES,
    FORWARD,
    HESSIAN,
    TANGENT,
    Pass,
    refuse_curvature,
)

Places = tuple[int, ...]
# Given the operands and their tangents, it gives the results and the terms of their tangents.
Jvp = Callable[[Settings, Operands, Operands, Places], tuple[Arrays, list[Arrays]]]
# Given the operands and the results' cotangents, it gives the linear field and its cotangents.
Transpose = Callable[[Settings, Operands, Arrays, Places], tuple[str, Arrays]]


def _without_zeros(derivatives: Arrays) -> Arrays:
    return [None if type(x) is ad.Zero else x for x in derivatives]


def _any(derivatives: Arrays) -> bool:
    return any(x is not None for x in derivatives)


def _jvp_of(of: Pass) -> Callable[[Jvp], Jvp]:
    def register(rule: Jvp) -> Jvp:
        def flat(primals: Arrays, dots: Arrays, *, settings: Any, tree: Any, wanted: Any) -> Any:
            at, dot = tree.unflatten(primals), tree.unflatten(_without_zeros(dots))
            results, terms = rule(settings, at, dot, wanted)
            totals = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
            for term in terms:
                totals[: len(term)] = map(ad.add_tangents, totals, term)
            return results, totals

        ad.primitive_jvps[of.primitive] = flat
        return rule

    return register


def _transpose_of(of: Pass) -> Callable[[Transpose], Transpose]:
    def register(rule: Transpose) -> Transpose:
        def flat(given: Arrays, *leaves: Any, settings: Any, tree: Any, wanted: Any) -> Arrays:
            cotangents: list[Any] = [None] * len(leaves)
            given = _without_zeros(given)
            if _any(given):
                field, found = rule(settings, tree.unflatten(leaves), given, wanted)
                places = getattr(tree.unflatten(range(len(leaves))), field)
                for place, cotangent in zip(places, found, strict=True):
                    if place is not None and ad.is_undefined_primal(leaves[place]):
                        cotangents[place] = cotangent
            return cotangents

        ad.primitive_transposes[of.primitive] = flat
        return rule

    return register


def _unknown(linear: Arrays) -> Places:
    return tuple(place for place, x in enumerate(linear) if ad.is_undefined_primal(x))


def _for_each_input(at: Operands, places: Places, arrays: Arrays) -> Arrays:
    found = dict(zip(places, arrays, strict=True))
    return [found.get(place) for place in range(len(at.inputs))]


def _pushed(settings: Settings, at: Operands, tangents: Arrays) -> Arrays:
    return TANGENT(settings, Operands(at.inputs, at.saved, tangents))


def _along(settings: Settings, at: Operands, tangents: Arrays, known: Arrays = (None,)) -> Operands:
    """`known` may already hold the tangents of out and lse in that direction."""
    is_known = all(x is not None for x in known)
    pushed = known if is_known else _pushed(settings, at, tangents)
    return at._replace(tangents=tangents, pushed=pushed)


def _moving_inputs(settings: Settings, dot: Operands) -> bool:
    if "alibi" in settings.keys and dot.inputs[settings.place("alibi", 0)] is not None:
        raise UnsupportedError(
            "alibi is being differentiated; expected constant slopes. Pass them through "
            "jax.lax.stop_gradient, or read them in a score_mod, whose tables have derivatives"
        )
    return _any(dot.inputs)


def _refuse_third() -> NoReturn:
    raise UnsupportedError(
        "attention is differentiated a third time; expected a first or a second derivative"
    )


@_jvp_of(FORWARD)
def _forward_jvp(settings: Settings, at: Operands, dot: Operands, _wanted: Places) -> Any:
    at = at._replace(saved=FORWARD(settings, at, FOR_DERIVATIVES))
    return at.saved, [_pushed(settings, at, dot.inputs)] if _moving_inputs(settings, dot) else []


@_jvp_of(TANGENT)
def _tangent_jvp(settings: Settings, at: Operands, dot: Operands, _wanted: Places) -> Any:
    pushed, terms = TANGENT(settings, at), []
    if _any(dot.tangents):
        terms.append(_pushed(settings, at, dot.tangents))
    if _moving_inputs(settings, dot):
        terms.append(CURVATURE(settings, at._replace(pushed=pushed, second_tangents=dot.inputs)))
    return pushed, terms


@_jvp_of(BACKWARD)
def _backward_jvp(settings: Settings, at: Operands, dot: Operands, wanted: Places) -> Any:
    terms = []
    if _any(dot.cotangents):
        terms.append(BACKWARD(settings, at._replace(cotangents=dot.cotangents), wanted))
    if _moving_inputs(settings, dot):
        terms.append(HESSIAN(settings, _along(settings, at, dot.inputs, dot.saved[:2]), wanted))
    return BACKWARD(settings, at, wanted), terms


@_jvp_of(HESSIAN)
def _hessian_jvp(settings: Settings, at: Operands, dot: Operands, wanted: Places) -> Any:
    if _any(dot.inputs):
        _refuse_third()
    terms = []
    if _any(dot.cotangents):
        terms.append(HESSIAN(settings, at._replace(cotangents=dot.cotangents), wanted))
    if _any(dot.tangents):
        terms.append(HESSIAN(settings, _along(settings, at, dot.tangents, dot.pushed), wanted))
    return HESSIAN(settings, at, wanted), terms


@_jvp_of(CURVATURE)
def _curvature_jvp(_settings: Settings, _at: Operands, dot: Operands, _wanted: Places) -> Any:
    if _any(dot.inputs):
        _refuse_third()
    refuse_curvature()


@_transpose_of(TANGENT)
def _tangent_transpose(settings: Settings, at: Operands, given: Arrays, _wanted: Places) -> Any:
    places = _unknown(at.tangents)
    gradients = BACKWARD(settings, Operands(at.inputs, at.saved, cotangents=given), places)
    return "tangents", _for_each_input(at, places, gradients)


@_transpose_of(BACKWARD)
def _backward_transpose(settings: Settings, at: Operands, given: Arrays, wanted: Places) -> Any:
    return "cotangents", _pushed(settings, at, _for_each_input(at, wanted, given))


@_transpose_of(HESSIAN)
def _hessian_transpose(settings: Settings, at: Operands, given: Arrays, wanted: Places) -> Any:
    direction, places = _for_each_input(at, wanted, given), _unknown(at.tangents)
    if not places:
        operands = at._replace(cotangents=(), second_tangents=direction)
        return "cotangents", CURVATURE(settings, operands)
    # A Hessian is its own transpose.
    products = HESSIAN(settings, _along(settings, at, direction), places)
    return "tangents", _for_each_input(at, places, products)


@_transpose_of(CURVATURE)
def _curvature_transpose(settings: Settings, at: Operands, given: Arrays, _wanted: Places) -> Any:
    places = _unknown(at.second_tangents)
    if not places:
        refuse_curvature()
    products = HESSIAN(settings, at._replace(cotangents=given, second_tangents=()), places)
    return "second_tangents", _for_each_input(at, places, products)
