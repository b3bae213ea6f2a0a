"""The backward pass and the two tangent passes, which recompute each chunk's weights.

The products follow the formulas of src/core/tangent.hpp, so that nothing hidden gets into them.
Autograd differentiates only the step from q·k to the logits, which is elementwise.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rapt._arrays.torch import internals
from rapt._calls import Call
from rapt._torch import passes, schema
from rapt._torch.shapes import sum_type
from rapt._torch.unfused.chunks import (
    Chunk,
    Part,
    dots,
    is_finite,
    over_keys,
    over_rows,
    parts_of,
    placed,
)
from rapt._torch.unfused.forward import fused


def _leaf(x: Tensor, is_tracked: bool = True) -> Tensor:
    x = x.clone() if x.is_inference() else x.detach()
    return x.requires_grad_(is_tracked)


def _pull(
    outputs: Sequence[Any], inputs: Sequence[Tensor], along: Sequence[Any], **options: bool
) -> list[Any]:
    """autograd.grad, for which None is zero, and anything may be constant."""
    live = [(y, g) for y, g in zip(outputs, along, strict=True) if y is not None and g is not None]
    live = [(y, g) for y, g in live if y.requires_grad]
    is_tracked = [bool(live) and x.requires_grad for x in inputs]
    tracked = list(itertools.compress(inputs, is_tracked))
    found: Any = ()
    if tracked:
        ys, gs = zip(*live, strict=True)
        with internals.own_autograd():
            found = torch.autograd.grad(ys, tracked, gs, True, allow_unused=True, **options)
    return passes.spread(found, is_tracked)


def _terms_of(call: Call) -> list[Any]:
    """The entries of a call, or of its derivatives, in the order of a chunk's terms after q·k."""
    return [*call.get("bias", ()), *call.get("_score_tables", ())]


class _Step:
    """A chunk with its weights. `moving` says which of its terms have derivatives."""

    def __init__(self, chunk: Chunk, moving: Sequence[bool], lse: Tensor | None = None) -> None:
        self.chunk, terms = chunk, chunk.terms()
        with internals.own_autograd():
            self.terms = [_leaf(*pair) for pair in zip(terms, moving, strict=True)]
            self.z = chunk.logits(self.terms)
        z, sinks = self.z.detach(), chunk.part.sinks
        self.seen, self.survival, self.sink_weight = z != -math.inf, chunk.survival(), None
        if lse is not None:
            lse = chunk.of_rows(chunk.part.of_rows(lse))
            self.seen &= ~lse.isinf()
            self.p = self.only_seen((z - lse).exp())
            return
        weights, top, total = chunk.softmax(z)
        self.p = self.only_seen(weights.div_(total))
        if sinks is not None:
            self.is_empty = total == 0
            self.sink_weight = torch.where(
                self.is_empty, 0, (sinks[:, None, None] - top).exp() / total
            )

    def only_seen(self, x: Tensor | None) -> Tensor:
        return torch.zeros_like(self.p) if x is None else torch.where(self.seen, x, 0)

    def dropped(self, x: Tensor) -> Tensor:
        return x if self.survival is None else x * self.survival

    def rows(self, x: Tensor) -> Tensor:
        return self.chunk.of_rows(self.chunk.part.of_queries(x))

    def keys(self, x: Tensor) -> Tensor:
        return self.chunk.of_keys(self.chunk.part.of_keys(x))

    def lse(self, x: Tensor) -> Tensor:
        return self.chunk.of_rows(self.chunk.part.of_rows(x))

    def over_keys(self, weights: Tensor, x: Tensor) -> Tensor:
        return over_keys(weights, x, None if is_finite(x) else self.seen)

    def over_rows(self, weights: Tensor, x: Tensor) -> Tensor:
        return over_rows(weights, x, None if is_finite(x) else self.seen, self.chunk.k)

    def linearise(self, dz: Tensor, dot: Call) -> tuple[list[Any], list[Any], Tensor]:
        """The terms' gradients for dZ, the terms' tangents, and the logits' tangent.

        The first are linear in dZ, so their own backward pass gives the last.
        """
        chunk, part = self.chunk, self.chunk.part
        products = [] if dot["q"] is None else [dots(self.rows(dot["q"]), chunk.k)]
        products += [] if dot["k"] is None else [dots(chunk.q, self.keys(dot["k"]))]
        tangents = [self.only_seen(sum(products[1:], products[0])) if products else None]
        tangents += [x if x is None else chunk.cut_bias(x) for x in dot.get("bias", ())]
        tangents += [x if x is None else part.table(x) for x in dot.get("_score_tables", ())]
        with internals.own_autograd():
            dz = _leaf(dz)
        gradients = _pull([self.z], self.terms, [dz], create_graph=True)
        return gradients, tangents, self.only_seen(_pull(gradients, [dz], tangents)[0])

    def sink_tangent(self, dot: Call) -> Any:
        part = self.chunk.part
        return (
            0
            if dot.get("sinks") is None
            else placed(dot["sinks"], part.device, part.dtype)[:, None, None]
        )


def tangent(call: Call, host: Call, later: passes.Later) -> list[Tensor]:
    dot, out = schema.join({}, later.keys, later.tangents), later.saved.out
    dot_out, dot_lse = torch.zeros_like(out), torch.zeros_like(later.saved.statistics[..., 0])
    for part in parts_of(call, host):
        for chunk in part.chunks():
            step = _Step(chunk, [True, *(x is not None for x in _terms_of(dot))])
            moved = step.p * step.linearise(torch.ones_like(step.p), dot)[2]
            of_lse = moved.sum(-1, keepdim=True)
            if step.sink_weight is not None:
                of_lse += step.sink_weight * step.sink_tangent(dot)
            of_out = step.over_keys(step.dropped(moved), chunk.v) - of_lse * step.rows(out)
            if dot["v"] is not None:
                of_out += step.over_keys(step.dropped(step.p), step.keys(dot["v"]))
            part.of_queries(dot_out)[..., chunk.rows, :] = of_out
            part.of_rows(dot_lse)[..., chunk.rows, :] = of_lse
    return [dot_out, dot_lse]


def _add_chunk(
    step: _Step, sums: Call, out: Tensor, upstream: Sequence[Any], dot: Call | None
) -> None:
    """Adds a chunk's share of the gradients to `sums` or, with `dot`, that of their tangents."""
    chunk, part, p = step.chunk, step.chunk.part, step.p
    grad_out = step.rows(upstream[0])
    delta = (grad_out * step.rows(out)).sum(-1, keepdim=True)
    if upstream[1] is not None:
        delta -= step.lse(upstream[1])
    excess = step.dropped(dots(grad_out, chunk.v)).sub_(delta)
    dz = step.only_seen(p * excess)
    # Each has the weights of a sum that gives dQ or dK, and what they weigh.
    for_q: list[tuple[Tensor, Tensor]] = []
    for_k: list[tuple[Tensor, Tensor]] = []
    if dot is None:
        gradients = _pull([step.z], step.terms, [dz])
    else:
        first, tangents, dot_z = step.linearise(dz, dot)
        dot_lse = step.lse(dot["_dot_lse"])
        dot_delta = (grad_out * step.rows(dot["_dot_result"])).sum(-1, keepdim=True)
        dot_excess = -dot_delta
        if dot["v"] is not None:
            dot_excess = dot_excess + step.dropped(dots(grad_out, step.keys(dot["v"])))
        p = step.only_seen(p * (dot_z - dot_lse))
        dot_dz = step.only_seen(p * excess + step.p * dot_excess)
        gradients = _pull([step.z, *first], step.terms, [dot_dz, *tangents])
        if step.sink_weight is not None:
            delta = delta * (step.sink_tangent(dot) - dot_lse) + dot_delta
        for_q += [] if dot["k"] is None else [(step.only_seen(first[0]), step.keys(dot["k"]))]
        for_k += [] if dot["q"] is None else [(step.only_seen(first[0]), step.rows(dot["q"]))]

    ds = step.only_seen(gradients[0])
    for pair in [(ds, chunk.k), *for_q] if sums["q"] is not None else ():
        part.of_queries(sums["q"])[..., chunk.rows, :] += step.over_keys(*pair)
    for pair in [(ds, chunk.q), *for_k] if sums["k"] is not None else ():
        part.of_keys(sums["k"])[..., chunk.keys, :] += step.over_rows(*pair)
    if sums["v"] is not None:
        part.of_keys(sums["v"])[..., chunk.keys, :] += step.over_rows(step.dropped(p), grad_out)
    if step.sink_weight is not None and sums.get("sinks") is not None:
        shares = torch.where(step.is_empty, 0, step.sink_weight * delta)
        sums["sinks"] -= shares.sum_to_size(part.heads, 1, 1).view(-1).to(sums["sinks"].device)
    for n, (total, gradient) in enumerate(zip(_terms_of(sums), gradients[1:], strict=True)):
        if total is None or gradient is None:
            continue
        if n < len(sums.get("bias", ())):
            chunk.rows_of(total)[..., chunk.columns_of(total)] += gradient.to(total.device)
        else:
            total += gradient.to(total.device)


def _add_fused(part: Part, sums: Call, grad_out: Tensor) -> bool:
    """Whether PyTorch's fused kernels could do it. They too recompute the forward pass."""
    with internals.own_autograd():
        inputs = [_leaf(x) for x in (part.q, part.k, part.v)]
        out = fused(part, *inputs)
    if out is None:
        return False
    gradients = _pull([out], inputs, [part.of_queries(grad_out).to(part.q.dtype)])
    if not is_finite(*gradients):
        return False
    for key, gradient in zip("qkv", gradients, strict=True):
        if sums[key] is not None:
            (part.of_queries if key == "q" else part.of_keys)(sums[key]).copy_(gradient)
    return True


def _gradients(call: Call, host: Call, later: passes.Later, lse: Tensor | None) -> list[Tensor]:
    dtype = sum_type(call["q"])
    totals = [
        torch.zeros_like(x, dtype=torch.promote_types(x.dtype, dtype)) if is_wanted else None
        for x, is_wanted in zip(later.tensors, later.wanted, strict=True)
    ]
    sums, dot = schema.join({}, later.keys, totals), None
    moving = [x is not None for x in _terms_of(sums)]
    if later.pushed:
        dot = schema.join(
            dict(zip(schema.PUSHED, later.pushed, strict=True)), later.keys, later.tangents
        )
        moving = [flag or x is not None for flag, x in zip(moving, _terms_of(dot), strict=True)]
    may_fuse = dot is None and lse is None and later.upstream[1] is None
    for part in parts_of(call, host):
        if not (may_fuse and _add_fused(part, sums, later.upstream[0])):
            for chunk in part.chunks():
                step = _Step(chunk, [True, *moving], lse)
                _add_chunk(step, sums, later.saved.out, later.upstream, dot)
    return [x.to(of.dtype) for x, of in zip(totals, later.tensors, strict=True) if x is not None]


def backward(call: Call, host: Call, later: passes.Later) -> list[Tensor]:
    """The kernel of the backward operator, and of its tangent."""
    return _gradients(call, host, later, None)


def differentiate_from_lse(call: Call, host: Call) -> list[Tensor]:
    rest = dict(call)
    out, lse = rest.pop("_result"), rest.pop("_lse")
    upstream = rest.pop("_grad_out"), rest.pop("_grad_lse", None)
    keys, tensors, scalars = passes.take_apart(rest)
    wanted = [key in ("q", "k", "v") for key in keys]
    later = passes.Later(
        keys, tensors, scalars, passes.Saved(out, lse, lse), wanted, upstream, (), ()
    )
    return [x.contiguous() for x in _gradients(rest, host, later, lse)]
