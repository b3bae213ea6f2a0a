"""The point at which attention is differentiated, and the passes that can follow there.

For inputs x, results f(x), tangents t of the inputs and gradients g of the results, those are:

- the tangent pass, J t, where J is f's Jacobian;
- the backward pass, Jᵀ g;
- the backward pass's tangent, H t, where H is the Hessian of g·f.

Each goes through its operator, so that every level of differentiation can record it. A tangent or a
gradient that is None is zero, and stays None.
"""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from rapt._arrays.torch import internals, library, seeds
from rapt._calls import ATTEND, Call
from rapt._calls.parameters import DIFFERENTIABLE
from rapt._errors import UnsupportedError
from rapt._torch import passes, schema

Derivatives = Sequence[Any]  # Tensors, and None for each that is zero.
# Given a point, g, t and u, it gives the gradients of uᵀ H t: those for x, and then those for g.
Fallback = Callable[["Point", Derivatives, Derivatives, Derivatives], Derivatives]

# What gives the calls that are being recorded the derivatives that Rapt has no pass for.
FALLBACK: ContextVar[Fallback | None] = ContextVar("fallback", default=None)


def keep(tensors: Iterable[Any]) -> list[Any]:
    """Autograd cannot see an inference tensor change, and so will save only a copy of one."""
    return [library.snapshot(x) if x is not None and x.is_inference() else x for x in tensors]


def plain(derivative: torch.Tensor | None) -> torch.Tensor | None:
    """Autograd passes on derivatives whose memory does not hold their values."""
    if derivative is None or internals.is_efficient_zero(derivative):
        return None
    return derivative.resolve_neg() if derivative.layout is torch.strided else derivative.to_dense()


def plain_upstream(
    out: torch.Tensor, grad_out: torch.Tensor | None, grad_lse: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The gradients of out and lse, as the backward pass can read them."""
    of_out = plain(grad_out)
    return out.new_zeros(()).expand_as(out) if of_out is None else of_out, plain(grad_lse)


def is_zero(derivatives: Derivatives) -> bool:
    return all(x is None for x in derivatives)


class Point(NamedTuple):
    """A forward pass that has run. Lists of tangents and flags have an entry for each tensor."""

    keys: Sequence[str]
    tensors: Sequence[torch.Tensor]
    scalars: Call
    saved: passes.Saved
    fallback: Fallback | None

    def push_forward(self, tangents: Derivatives) -> Derivatives:
        """J t: the tangents of out and lse."""
        return self._run(schema.TANGENT, self._direction(tangents))

    def pull_back(self, wanted: Sequence[bool], upstream: Derivatives) -> Derivatives:
        """Jᵀ g."""
        return self._gradients(schema.BACKWARD, wanted, upstream, {})

    def hessian_product(
        self,
        wanted: Sequence[bool],
        upstream: Derivatives,
        tangents: Derivatives,
        pushed: Derivatives = (),
    ) -> Derivatives:
        """H t. `pushed` is J t, if the caller has that."""
        if not any(wanted) or is_zero(upstream) or is_zero(tangents):
            return [None] * len(wanted)
        along = dict(zip(schema.PUSHED, pushed or self.push_forward(tangents), strict=True))
        along |= self._direction(tangents)
        return self._gradients(schema.BACKWARD_TANGENT, wanted, upstream, along)

    def _direction(self, tangents: Derivatives) -> Call:
        given = [plain(x) for x in tangents]
        moved = []
        for key, tensor, tangent in zip(self.keys, self.tensors, given, strict=True):
            if tangent is None:
                continue
            if key not in DIFFERENTIABLE:
                raise UnsupportedError(
                    f"{key} has a forward-mode tangent, which Rapt cannot carry; "
                    "expected a detached tensor"
                )
            moved.append(tangent.to(tensor.dtype))
        return {"_tangents": moved, "_moving": [x is not None for x in given]}

    def _gradients(
        self, operator: schema.Operator, wanted: Sequence[bool], upstream: Derivatives, more: Call
    ) -> Derivatives:
        if not any(wanted) or is_zero(upstream):
            return [None] * len(wanted)
        grad_out, grad_lse = plain_upstream(self.saved.out, *upstream)
        own = {"_grad_out": grad_out, "_grad_lse": grad_lse, "_wanted": list(wanted)}
        return passes.spread(self._run(operator, own | more), wanted)

    def _run(self, operator: schema.Operator, own: Call) -> Derivatives:
        call = schema.join(dict(self.scalars), self.keys, self.tensors)
        ATTEND.normalise(call)
        if call.get("dropout", 0.0) > 0:
            seeds.check_replayable()
        call.update(zip(schema.SAVED, self.saved, strict=True))
        if self.fallback is None:
            return list(operator(call | own))
        token = FALLBACK.set(self.fallback)
        try:
            return list(operator(call | own))
        finally:
            FALLBACK.reset(token)
