"""The attention weights that a model returns for `output_attentions=True`."""

import sys
from typing import Any

import torch
from transformers.utils import output_capturing

import rapt
from rapt._arrays.torch import internals, library
from rapt.transformers._pattern import Options

# The most channels that a value may have.
_KEYS_AT_ONCE = 1024


def are_wanted(output_attentions: bool | None) -> bool:
    """Whether the layer that has called the attention function must return its weights.

    Eager attention always returns them, so not every model passes the keyword on: GPT-2 tells only
    the hooks that collect its layers' results, and Falcon only the layer.
    """
    if output_attentions:
        return True
    collector: Any = output_capturing._active_collector
    if torch.compiler.is_compiling():
        return _collects_weights(collector.global_var)
    layer = sys._getframe(2)
    if "output_attentions" in layer.f_code.co_varnames and layer.f_locals.get("output_attentions"):
        return True
    return _collects_weights(collector.get())


def _collects_weights(collected: dict[str, Any] | None) -> bool:
    return any(name.endswith("attentions") for name in collected) if collected else False


def weights_of(query: torch.Tensor, key: torch.Tensor, options: Options) -> torch.Tensor:
    """(batch, heads, queries, keys) in the query's type, from inputs with heads before tokens."""
    tensors = query, key, options["sinks"], *(options["bias"] or ())
    if not library.may_be_differentiated(*tensors):
        return _constant(query, key, options)
    if torch.compiler.is_compiling() or internals.is_transforming() or internals.in_forward_mode():
        return _differentiable(query, key, options)
    weights: torch.Tensor = _Weights.apply(options, *tensors)
    return weights


def _constant(query: torch.Tensor, key: torch.Tensor, options: Options) -> torch.Tensor:
    return rapt.weights(query, key, layout="bhsd", **options).to(query.dtype)


def _differentiable(query: torch.Tensor, key: torch.Tensor, options: Options) -> torch.Tensor:
    """The weights are what attention makes of one-hot values. That takes cubic time."""
    keys = torch.arange(key.shape[2], device=key.device)
    parts = []
    for some in torch.split(keys, _KEYS_AT_ONCE):
        values = (keys[:, None] == some).to(key.dtype).expand(*key.shape[:2], -1, -1)
        parts.append(rapt.attention(query, key, values, layout="bhsd", **options))
    return torch.cat(parts, -1)


def _changes(tensors: tuple[torch.Tensor | None, ...]) -> list[int]:
    return [internals.changes_to(x) for x in tensors if x is not None]


class _Weights(torch.autograd.Function):
    """Puts off the costly form until a loss, as in distillation, does use the weights."""

    @staticmethod
    def forward(ctx: Any, options: Options, *tensors: Any) -> torch.Tensor:
        # Autograd cannot save these, since a checkpoint reruns the layer with nothing collecting.
        ctx.tensors, ctx.changes = tensors, _changes(tensors)
        ctx.options = options
        return _constant(tensors[0], tensors[1], options)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if _changes(ctx.tensors) != ctx.changes:
            raise rapt.ArgumentError(
                "an input of the attention weights, such as a static cache's keys, was changed in "
                "place after they were computed; expected it to last until their backward pass"
            )
        flags, wants_graph = ctx.needs_input_grad[1:], torch.is_grad_enabled()
        with torch.enable_grad():
            # Views keep the inputs' gradients apart, even if one was computed from another.
            views: list[Any] = [x if x is None else x.view_as(x) for x in ctx.tensors]
            query, key, sinks, *biases = views
            weights = _differentiable(query, key, ctx.options | {"sinks": sinks, "bias": biases})
        wanted = [x for x, flag in zip(views, flags, strict=True) if flag]
        found = iter(torch.autograd.grad(weights, wanted, gradient, create_graph=wants_graph))
        return (None, *[next(found) if flag else None for flag in flags])
