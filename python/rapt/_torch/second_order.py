"""The derivatives of the passes that follow a forward one, in the terms of `point`.

Each pass is linear in its g and its t, and a Hessian is symmetric, so those passes give their own
derivatives. Only the derivatives of uᵀ H t are missing: by x it is a third derivative, and by g it
is forward mode over forward mode.

What a pass reuses, such as out and J t, is no input of its function, since these rules are for the
whole derivative by x.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from rapt._arrays.torch import internals, library
from rapt._calls import Call
from rapt._errors import UnsupportedError
from rapt._torch import passes, vmap
from rapt._torch.point import FALLBACK, Derivatives, Point, is_zero, keep, plain


class _Inputs(NamedTuple):
    """Something for each input of a pass: the input itself, a derivative or a flag."""

    x: Sequence[Any]
    g: Sequence[Any]
    t: Sequence[Any]

    @classmethod
    def split(cls, flat: Sequence[Any], count: int) -> "_Inputs":
        return cls(flat[:count], flat[count : count + 2], flat[count + 2 :])


class _Run(NamedTuple):
    """A pass that has run."""

    point: Point
    wanted: Sequence[bool]
    g: Derivatives
    t: Derivatives
    pushed: Derivatives  # J t, if the pass has a t.


def _add(first: Derivatives, second: Derivatives) -> Derivatives:
    pairs = zip(first, second, strict=True)
    return [b if a is None else a if b is None else a + b for a, b in pairs]


def _beyond(run: _Run, u: Derivatives) -> _Inputs:
    """The gradients of uᵀ H t, by x and by g."""
    point = run.point
    if point.fallback is None:
        raise UnsupportedError(
            "Rapt has no third derivative, and no forward mode over forward mode; expected at most "
            "two derivatives of attention, one of them in reverse mode, as in torch.func.hessian"
        )
    return _Inputs.split(point.fallback(point, run.g, run.t, u), len(point.keys))


class _Pass(internals.KernelFunction):  # type: ignore[misc]
    """Attaches a later pass's rules to its results. Its inputs are x, g and t."""

    @staticmethod
    def pull(run: _Run, asked: _Inputs, gradients: Derivatives) -> _Inputs:
        """The gradients of the inputs, from those of the results."""
        raise NotImplementedError

    @staticmethod
    def push(run: _Run, dot: _Inputs) -> Derivatives:
        """The tangents of the results, from those of the inputs."""
        raise NotImplementedError

    @classmethod
    def record(cls, call: Call, proceed: Callable[[Call], Any]) -> list[torch.Tensor]:
        """The autograd kernel of its operator."""
        later, results = passes.take_later_apart(call), proceed(call)
        if not later.wanted:
            later = later._replace(pushed=results)
        inputs = *later.tensors, *later.upstream, *later.tangents
        return list(cls.apply((cls, later, results), *inputs))

    @staticmethod
    def forward(ctx: Any, run: tuple[Any, ...], *inputs: torch.Tensor | None) -> Any:
        ctx.rules, later, results = run
        ctx.keys, ctx.scalars, ctx.wanted = later.keys, later.scalars, later.wanted
        ctx.fallback = FALLBACK.get()
        kept = keep((*later.saved, *(later.pushed or (None, None)), *inputs))
        ctx.save_for_backward(*kept)
        ctx.save_for_forward(*kept)
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[Any, ...]:
        given = [plain(x) for x in gradients]
        if is_zero(given):
            return (None,) * len(ctx.needs_input_grad)
        run, flags = _run_of(ctx, ctx.saved_tensors), internals.gradients_asked_of(ctx)[1:]
        asked = _Inputs.split(flags, len(ctx.keys))

        def pull(*own: Any) -> Derivatives:
            own = tuple(passes.spread(own, run.wanted)) if run.wanted else own
            found = itertools.chain(*ctx.rules.pull(run, asked, own))
            return [x if flag else None for x, flag in zip(found, flags, strict=True)]

        return None, *vmap.over_batched_gradients(pull, *given)

    @staticmethod
    def jvp(ctx: Any, _run: None, *tangents: torch.Tensor | None) -> tuple[Any, ...]:
        def push(*own: Any) -> Derivatives:
            found = ctx.rules.push(run, _Inputs.split(own, len(ctx.keys)))
            return list(itertools.compress(found, run.wanted)) if run.wanted else found

        with internals.forward_mode_enabled():
            run = _run_of(ctx, [library.primal_of(x) for x in ctx.saved_tensors])
            return tuple(vmap.over_batched_gradients(push, *tangents))


def _run_of(ctx: Any, kept: Sequence[Any]) -> _Run:
    x, g, t = _Inputs.split(kept[5:], len(ctx.keys))
    point = Point(ctx.keys, x, ctx.scalars, passes.Saved(*kept[:3]), ctx.fallback)
    return _Run(point, ctx.wanted, g, t, kept[3:5])


class Tangent(_Pass):
    """J t."""

    @staticmethod
    def pull(run: _Run, asked: _Inputs, gradients: Derivatives) -> _Inputs:
        by_x = run.point.hessian_product(asked.x, gradients, run.t, run.pushed)
        return _Inputs(by_x, (None, None), run.point.pull_back(asked.t, gradients))

    @staticmethod
    def push(run: _Run, dot: _Inputs) -> Derivatives:
        if is_zero(dot.x):
            return run.point.push_forward(dot.t)
        return _add(_beyond(run, dot.x).g, run.point.push_forward(dot.t))


class Backward(_Pass):
    """Jᵀ g."""

    @staticmethod
    def pull(run: _Run, asked: _Inputs, gradients: Derivatives) -> _Inputs:
        pushed = run.point.push_forward(gradients)
        return _Inputs(run.point.hessian_product(asked.x, run.g, gradients, pushed), pushed, ())

    @staticmethod
    def push(run: _Run, dot: _Inputs) -> Derivatives:
        by_x = run.point.hessian_product(run.wanted, run.g, dot.x)
        return _add(by_x, run.point.pull_back(run.wanted, dot.g))


class BackwardTangent(_Pass):
    """H t."""

    @staticmethod
    def pull(run: _Run, asked: _Inputs, gradients: Derivatives) -> _Inputs:
        others = _Inputs([None] * len(asked.x), (None, None), ())
        if any(asked.x) or any(asked.g):
            others = _beyond(run, gradients)
        return others._replace(t=run.point.hessian_product(asked.t, run.g, gradients))

    @staticmethod
    def push(run: _Run, dot: _Inputs) -> Derivatives:
        by_x = [None] * len(dot.x) if is_zero(dot.x) else _beyond(run, dot.x).x
        by_g = run.point.hessian_product(run.wanted, dot.g, run.t, run.pushed)
        return _add(by_x, _add(by_g, run.point.hessian_product(run.wanted, run.g, dot.t)))
