"""The size of the terms that each gradient sums, which is what its rounding errors scale with.

With P the weights, F what dropout multiplies them by, and dL the gradient of lse, the gradient of
the scores is

    dS = P * (F * dO V' - delta + dL),    where delta sums P * F * dO V' over each row.

On absolute values that is A = P * (F * |dO||V|' + |dL|). delta is a mean of the first term, so it
adds nothing to the size, except where there is no such term: for a dropped pair and for the sink,
whose F is 0, the mean stands in. Each gradient then sums A as it sums dS:

    dQ: |scale| A|K|      dK: |scale| A'|Q|      dV: (P * F)'|dO|
    a bias: A, summed over its broadcast axes    a sink: its column of A, summed over its head

A score function multiplies A by the size of its slope: in the score for all but dV and the sink,
and in what it reads for a table.
"""

from functools import partial

import torch

from support import oracle
from support.functions import ScoreMod
from support.gradients import differentiate


def gradient_magnitudes(call, upstream, sum_type):
    """Each gradient of `call`, computed on absolute values."""
    # A weight below the smallest normal number may be flushed to zero. Counting it as at least
    # this much makes that loss one rounding.
    least_weight = torch.finfo(sum_type).tiny / torch.finfo(sum_type).eps
    attend = partial(_attend, least_weight)
    return differentiate(
        lambda call: oracle.for_each_sequence(attend, call, torch.float64),
        call,
        [None if gradient is None else gradient.abs() for gradient in upstream],
    )


def _attend(least_weight, q, k, v, **options):
    """Its values mean nothing. Autograd sums its gradients over groups and broadcast axes."""
    weighing = oracle.weigh(q, k, v, **options)
    weights = weighing.weights.detach()
    weights = torch.where(weights > 0, weights.clamp(min=least_weight), 0)
    scores = abs(oracle.scale_of(q, options.get("scale"))) * (_size(q) @ _size(weighing.k).mT)
    scores = sum(oracle.biases_of(options.get("bias")), scores)
    if options.get("score_mod") is not None:
        scores = ScoreMod.of(options["score_mod"]).on_absolute_values(scores, *weighing.before_mod)
    scores = torch.cat([scores, weighing.sink], -1)
    survivors, lse = _AbsoluteSoftmax.apply(scores, weights, weighing.factors)
    return oracle.Evaluation(survivors[..., :-1] @ _size(weighing.v), lse, weighing.added)


def _size(x):
    """|x|, with the gradient of x."""
    return x.detach().abs() + (x - x.detach())


class _AbsoluteSoftmax(torch.autograd.Function):
    """Softmax and dropout with given weights, whose backward pass yields A in place of dS."""

    @staticmethod
    def forward(ctx, scores, weights, factors):
        ctx.save_for_backward(weights, factors)
        return weights * factors, weights.sum(-1)

    @staticmethod
    def backward(ctx, products, lse_gradient):
        weights, factors = ctx.saved_tensors
        delta = (weights * factors * products).sum(-1, keepdim=True)
        terms = torch.where(factors > 0, factors * products, delta)
        return weights * (terms + lse_gradient[..., None]), None, None
