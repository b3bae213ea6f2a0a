"""The operators under vmap.

Entries run one after another, each on every thread. One more batch axis would not do: it would
renumber the sequences that dropout hashes, and cannot hold mapped offsets, sinks or seeds.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rapt._arrays.torch import internals, library


def _entry(argument: Any, axis: Any, index: int) -> Any:
    if isinstance(argument, list) and axis is not None:
        return [_entry(*pair, index) for pair in zip(argument, axis, strict=True)]
    if axis is None:
        return argument
    if argument.shape[axis] == 0:
        return argument.sum(axis, dtype=argument.dtype)
    return argument.select(axis, index)


def _map(
    operator: Callable[..., Any], size: int, axes: Sequence[Any], arguments: Sequence[Any]
) -> list[Sequence[torch.Tensor]]:
    """The entries of each result. With no entry, one of zeros still has to give the shapes."""
    results = [
        operator(*_entry(list(arguments), axes, index)) for index in range(max(int(size), 1))
    ]
    return list(zip(*results, strict=True))


def _stack(entries: Sequence[torch.Tensor], size: int) -> torch.Tensor:
    stacked = torch.stack(list(entries))
    return stacked if size > 0 else stacked[:0]


def rule_for(operator: Callable[..., Any]) -> Callable[..., Any]:
    """The rule for an operator that returns a list of tensors."""

    def rule(info: Any, axes: Sequence[Any], *arguments: Any, **scalars: Any) -> Any:
        size = info.batch_size
        results = _map(functools.partial(operator, **scalars), size, axes, arguments)
        if not scalars.get("_saves"):
            return [_stack(entries, size) for entries in results], [0] * len(results)
        # The entries have the same shapes and types, and so the same back end. They may differ in
        # their masks, so this is a copy, which does not lead to the mask that the first one built.
        # On a GPU none is built, and a copy would not lead to the back end either.
        ran_on = results.pop()[0]
        shared = ran_on if ran_on.is_cuda else library.SNAPSHOT(ran_on)
        stacked = [_stack(entries, size) for entries in results]
        return [*stacked, shared], [*[0] * len(stacked), None]

    return rule


def over_batched_gradients(
    differentiate: Callable[..., Sequence[Any]], *gradients: torch.Tensor | None
) -> Sequence[Any]:
    """`differentiate(*gradients)`, for each entry if `is_grads_batched` has made them a batch.

    That vmap is an older one, for which an operator can have no rule.
    """
    batched = [x for x in gradients if x is not None and internals.is_batched_gradient(x)]
    if not batched:
        return differentiate(*gradients)
    level, size = max(internals.innermost_batch(x) for x in batched)
    whole = [None if x is None else internals.unbatch(x, level, size) for x in gradients]
    axes = [None if x is None else 0 for x in gradients]
    results = _map(lambda *entry: over_batched_gradients(differentiate, *entry), size, axes, whole)
    return [
        None if entries[0] is None else internals.rebatch(_stack(entries, size), level)
        for entries in results
    ]
