"""The operators that the drop-ins and the paged cache define for themselves.

They have no derivative. They refuse a tensor that needs one, and never detach it.
"""

from collections.abc import Callable
from typing import Any

import torch

from rapt._arrays.torch import internals, library
from rapt._torch.derivatives import refuse_cached


def define(
    name: str,
    parameters: dict[str, str],
    results: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
) -> Any:
    signature = ", ".join(f"{kind} {parameter}" for parameter, kind in parameters.items())
    operator = library.define(name, f"({signature}) -> {results}", run, fake)

    def record(*arguments: Any) -> Any:
        """Only here does a tensor show what an outer transform, or a loaded graph, wants of it."""
        for parameter, argument in zip(parameters, arguments, strict=True):
            if isinstance(argument, torch.Tensor) and library.has_derivative(argument):
                refuse_cached(parameter)
        return internals.below_autograd(operator, *arguments)

    library.LIBRARY.impl(name, record, "Autograd")
    return operator
