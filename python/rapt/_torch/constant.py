"""Operators that have no derivative. They refuse a tensor that needs one, and never detach it."""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch

from rapt._arrays.kind import wrong_device
from rapt._arrays.torch import internals, library
from rapt._arrays.torch.library import has_derivative
from rapt._errors import UnsupportedError
from rapt._torch import operators


def _refuse(name: str) -> NoReturn:
    raise UnsupportedError(
        f"{name} requires a gradient, which cannot pass through a KV cache; "
        "expected a call under torch.no_grad(), or a detached tensor"
    )


def check_untracked(arrays: Iterable[tuple[str, Any]]) -> None:
    """For when grad mode is on."""
    for name, array in arrays:
        if isinstance(array, torch.Tensor) and array.requires_grad:
            _refuse(name)


def needs_operator(first: torch.Tensor) -> bool:
    """Whether a call on this tensor cannot go straight to C++."""
    if internals.is_intercepted() or first.is_meta or internals.is_fake(first):
        return True
    if internals.is_jit_tracing():
        raise UnsupportedError("the call is being traced by torch.jit, which cannot record Rapt")
    return False


def check_meta(**tensors: torch.Tensor) -> None:
    """One meta argument is enough to skip a kernel, which must not go unnoticed by real ones."""
    if not all(tensor.is_meta or internals.is_fake(tensor) for tensor in tensors.values()):
        names = (name for name, tensor in tensors.items() if tensor.is_meta)
        raise wrong_device(next(names, "an argument"), "meta")


def define(
    name: str,
    parameters: dict[str, str],
    results: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    batched: Callable[[Any], Callable[..., Any]] | None = None,
    tags: tuple[torch.Tag, ...] = (),
    recorded: Callable[..., Any] | None = None,
) -> Any:
    """A new operator. `batched` makes its rule for vmap.

    `recorded(operator, *arguments)`, if given, serves the calls that need a derivative.
    """
    signature = ", ".join(f"{kind} {parameter}" for parameter, kind in parameters.items())
    library.LIBRARY.define(f"{name}({signature}) -> {results}", tags=tags)
    operator = getattr(torch.ops.rapt, name).default

    def record(*arguments: Any) -> Any:
        """Only here does a tensor show what an outer transform, or a loaded graph, wants of it."""
        for parameter, argument in zip(parameters, arguments, strict=True):
            for leaf in internals.tree_leaves(argument):
                if isinstance(leaf, torch.Tensor) and has_derivative(leaf):
                    return recorded(operator, *arguments) if recorded else _refuse(parameter)
        return internals.below_autograd(operator, arguments)()

    operators.register(name, run, fake, record, batched and batched(operator))
    return operator
