"""The gradients of `rapt.merge`."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from rapt._arrays.torch import internals
from rapt._calls.parameters import Call, setting
from rapt._errors import UnsupportedError


def _gradients(
    outputs: Sequence[Tensor], lses: Tensor, layout: str, grad_out: Tensor, grad_lse: Tensor
) -> tuple[list[Tensor], Tensor]:
    """out = Σ w·part, where w = softmax(lses). `lses` has the parts along its first axis."""

    def beside_channels(rows: Tensor) -> Tensor:
        return (rows if layout == "bhsd" else rows.mT).unsqueeze(-1)

    def row_sums(products: Tensor) -> Tensor:
        return products.sum(-1) if layout == "bhsd" else products.sum(-1).mT

    # An empty part may hold anything, so it is selected away: a weight of 0 would not stop a NaN.
    is_empty = lses == -torch.inf
    weights = lses.masked_fill(is_empty.all(0), 0).softmax(0)
    grad_out = grad_out.to(lses.dtype)
    grad_outputs, pulls = [], []
    for output, weight, empty in zip(outputs, weights, is_empty, strict=True):
        own = grad_out.masked_fill(beside_channels(empty), 0)
        grad_outputs.append((own * beside_channels(weight)).to(output.dtype))
        pulls.append(row_sums(own * output.masked_fill(beside_channels(empty), 0)))
    pull = torch.stack(pulls)
    grad_lses = weights * (grad_lse + (pull - (weights * pull).sum(0)))
    return grad_outputs, grad_lses.masked_fill(is_empty, 0)


class _Merge(internals.KernelFunction):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, results: list[Tensor], layout: str, *parts: Tensor) -> Any:
        ctx.save_for_backward(*parts)
        ctx.layout = layout
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        parts = ctx.saved_tensors
        outputs, lses = parts[: len(parts) // 2], torch.stack(parts[len(parts) // 2 :])
        grad_outputs, grad_lses = _gradients(outputs, lses, ctx.layout, grad_out, grad_lse)
        return None, None, *grad_outputs, *grad_lses.unbind()

    @staticmethod
    def jvp(ctx: Any, *_: Tensor | None) -> NoReturn:
        raise UnsupportedError(
            "a part of merge has a forward-mode tangent, but Rapt has no JVP; expected reverse mode"
        )


def record(call: Call, proceed: Callable[[Call], Any]) -> list[Tensor]:
    """The autograd kernel of its operator."""
    parts = (*call["outputs"], *call["lses"])
    return list(_Merge.apply(proceed(call), setting(call, "layout"), *parts))
