"""A rerouted call's third derivatives, from the plain formula and in quadratic memory.

Autograd does not say beforehand how often it will differentiate. So Rapt gives the first and second
derivatives, and comes here only when one that it has no pass for is asked for.
"""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rapt._calls import WEIGH, Call
from rapt._calls.parameters import DIFFERENTIABLE
from rapt._torch import passes, route, schema
from rapt._torch.point import Derivatives, Point
from rapt._torch.shapes import sum_type
from rapt.compat import _count
from rapt.compat._reroute import obstacles

_Loss = Callable[[Sequence[Tensor], Tensor], Tensor]


def _even_weights(call: Call) -> Tensor:
    """The weights if all scores were equal, which show what is hidden and what is dropped."""
    q, k = (
        call[key].new_zeros((*call[key].shape[:-1], 1), dtype=sum_type(call["q"])) for key in "qk"
    )
    options = {key: call[key] for key in call if key in WEIGH.keys and key not in DIFFERENTIABLE}
    weights: Tensor = route.run(WEIGH, q, {"q": q, "k": k, **options})
    return weights


def _loss_of(call: Call) -> _Loss:
    """g·out, as a function of q, k, v and any biases, and of g. SDPA has no other options."""
    even = _even_weights(call | {"dropout": 0.0})
    factors = (_even_weights(call) / even).nan_to_num(0) if call.get("dropout") else 1
    scale = call.get("scale", call["q"].shape[-1] ** -0.5)

    def loss(inputs: Sequence[Tensor], g: Tensor) -> Tensor:
        q, k, v, *biases = (x.to(even.dtype) for x in inputs)
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
        scores = sum(biases, scale * q @ k.mT).masked_fill(even == 0, -torch.inf)
        is_empty = (scores == -torch.inf).all(-1, keepdim=True)
        weights = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
        return ((weights * factors) @ v * g).sum()

    return loss


def _along(loss: _Loss, direction: Derivatives) -> _Loss:
    """Its directional derivative, by reverse mode, since forward mode may be in use already."""

    def derivative(inputs: Sequence[Tensor], g: Tensor) -> Tensor:
        pairs = zip(torch.func.grad(loss)(inputs, g), direction, strict=True)
        return sum(((x * y).sum() for x, y in pairs if y is not None), g.new_zeros(()))

    return derivative


def third_derivative(point: Point, g: Derivatives, t: Derivatives, u: Derivatives) -> Derivatives:
    """A `point.Fallback`. SDPA returns no lse, so that has no gradient."""
    _count.left("sdpa", obstacles.BEYOND)
    flags = [key in DIFFERENTIABLE for key in point.keys]
    inputs, t, u = (list(itertools.compress(each, flags)) for each in (point.tensors, t, u))
    with torch.autocast(point.saved.out.device.type, enabled=False):
        loss = _loss_of(schema.join(dict(point.scalars), point.keys, point.tensors))
        grad_out = torch.zeros_like(point.saved.out) if g[0] is None else g[0]
        by_x, by_g = torch.func.grad(_along(_along(loss, t), u), (0, 1))(inputs, grad_out)
    return [*passes.spread(by_x, flags), by_g, None]
