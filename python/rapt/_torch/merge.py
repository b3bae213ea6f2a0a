"""The derivatives of `rapt.merge`, in operations that PyTorch can differentiate again.

out = Σ w·part, where w = softmax(lses). A derivative that is None is zero.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rapt._arrays.torch import internals, library
from rapt._calls.parameters import Call, setting


class _Parts:
    """The outputs, and their weights along the first axis of one tensor."""

    def __init__(self, parts: Sequence[Tensor], layout: str) -> None:
        self.outputs, self.layout = parts[: len(parts) // 2], layout
        lses = torch.stack(list(parts[len(parts) // 2 :]))
        self.is_empty = lses == -torch.inf
        self.weights = lses.masked_fill(self.is_empty.all(0), 0).softmax(0)

    def beside_channels(self, rows: Tensor) -> Tensor:
        return (rows if self.layout == "bhsd" else rows.mT).unsqueeze(-1)

    def cleared(self, n: int, like_out: Tensor) -> Tensor:
        """An empty part may hold anything, and a weight of 0 would not stop a NaN."""
        return like_out.masked_fill(self.beside_channels(self.is_empty[n]), 0)

    def gradients(self, grad_out: Tensor | None, grad_lse: Tensor | None) -> list[Tensor | None]:
        grad_outputs: list[Tensor | None] = [None] * len(self.outputs)
        total: Any = 0 if grad_lse is None else grad_lse
        if grad_out is not None:
            grad_out, pulls = grad_out.to(self.weights.dtype), []
            for n, output in enumerate(self.outputs):
                own = self.cleared(n, grad_out)
                grad_outputs[n] = (own * self.beside_channels(self.weights[n])).to(output.dtype)
                sums = (own * self.cleared(n, output)).sum(-1)
                pulls.append(sums if self.layout == "bhsd" else sums.mT)
            pull = torch.stack(pulls)
            total = total + (pull - (self.weights * pull).sum(0))
        return [*grad_outputs, *(self.weights * total).masked_fill(self.is_empty, 0).unbind()]

    def tangents(self, dot_outputs: Sequence[Any], dot_lses: Sequence[Any]) -> tuple[Tensor, ...]:
        moved = {
            n: (self.weights[n] * dot).masked_fill(self.is_empty[n], 0)
            for n, dot in enumerate(dot_lses)
            if dot is not None
        }
        dot_lse = sum(moved.values(), torch.zeros_like(self.weights[0]))
        terms = [(n, dot, self.weights[n]) for n, dot in enumerate(dot_outputs) if dot is not None]
        for n, output in enumerate(self.outputs if moved else ()):
            terms.append((n, output, moved.get(n, 0) - self.weights[n] * dot_lse))
        dot_out: Any = sum(self.cleared(n, x) * self.beside_channels(by) for n, x, by in terms)
        return dot_out.to(self.outputs[0].dtype), dot_lse


class _Merge(internals.KernelFunction):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, results: list[Tensor], layout: str, *parts: Tensor) -> Any:
        ctx.save_for_backward(*parts)
        ctx.save_for_forward(*parts)
        ctx.set_materialize_grads(False)
        ctx.layout = layout
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, grad_out: Any, grad_lse: Any) -> tuple[Tensor | None, ...]:
        if grad_out is None and grad_lse is None:
            return (None,) * len(ctx.needs_input_grad)
        return None, None, *_Parts(ctx.saved_tensors, ctx.layout).gradients(grad_out, grad_lse)

    @staticmethod
    def jvp(ctx: Any, _results: None, _layout: None, *dots: Tensor | None) -> tuple[Tensor, ...]:
        with internals.forward_mode_enabled():
            parts = _Parts([library.primal_of(x) for x in ctx.saved_tensors], ctx.layout)
            return parts.tangents(dots[: len(dots) // 2], dots[len(dots) // 2 :])


def record(call: Call, proceed: Callable[[Call], Any]) -> list[Tensor]:
    """The autograd kernel of its operator."""
    parts = (*call["outputs"], *call["lses"])
    return list(_Merge.apply(proceed(call), setting(call, "layout"), *parts))
