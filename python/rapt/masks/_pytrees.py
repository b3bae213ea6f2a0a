"""Lets `torch.export` take a mask as an input, which must then be a tree of tensors.

Much else maps over trees, to move or cast a batch or to look at a checkpoint's arguments. That must
not cast a mask's tables or part it from its function, so it gets back the very mask that it had.
"""

import ast
from collections.abc import Callable, Iterable
from typing import Any

import torch

from rapt._arrays.torch import internals

Tensors = dict[str, Any]
# All that a mask is beside its tensors, as nested tuples of numbers, strings and None.
Layout = tuple[Any, ...]


class _Context:
    """A program that was exported with one mask takes any other whose context is equal."""

    def __init__(self, names: tuple[str, ...], layout: Layout, mask: Any = None) -> None:
        self.names, self.layout, self.mask = names, layout, mask

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Context):
            return NotImplemented
        return (self.names, self.layout) == (other.names, other.layout)

    def __hash__(self) -> int:
        return hash((self.names, self.layout))

    def __repr__(self) -> str:
        return repr((self.names, self.layout))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Context, (self.names, self.layout)


def is_real(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) and not internals.is_fake(leaf)


def register(
    kind: type,
    take_apart: Callable[[Any], tuple[Tensors, Layout]],
    put_together: Callable[[Tensors, Layout], Any],
) -> None:
    def flatten(mask: Any) -> tuple[list[Any], _Context]:
        if hasattr(mask, "_leaves"):
            return list(mask._leaves), mask._context
        tensors, layout = take_apart(mask)
        kept = None if internals.is_recording() else mask
        return list(tensors.values()), _Context(tuple(tensors), layout, kept)

    def flatten_with_keys(mask: Any) -> tuple[list[tuple[Any, Any]], _Context]:
        leaves, context = flatten(mask)
        return list(zip(map(internals.AttributeKey, context.names), leaves, strict=True)), context

    def unflatten(leaves: Iterable[Any], context: _Context) -> Any:
        leaves = list(leaves)
        if not all(isinstance(leaf, torch.Tensor) for leaf in leaves):
            # A tree of other things, such as vmap's axes, need only come apart as it was made.
            shell: Any = object.__new__(kind)
            shell._leaves, shell._context = leaves, context
            return shell
        if context.mask is not None and not internals.is_recording() and all(map(is_real, leaves)):
            return context.mask
        return put_together({context.names[n]: x for n, x in enumerate(leaves)}, context.layout)

    internals.register_pytree_node(
        kind,
        flatten,
        unflatten,
        serialized_type_name=f"{kind.__module__}.{kind.__name__}",
        to_dumpable_context=repr,
        from_dumpable_context=lambda text: _Context(*ast.literal_eval(text)),
        flatten_with_keys_fn=flatten_with_keys,
    )
    internals.register_pytree_flatten_spec(kind, lambda mask, _: flatten(mask)[0])
