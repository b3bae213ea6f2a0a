"""Calls a traced function on tensors, through an operator, so that it compiles and vmaps.

The host does the work, so tensors on a GPU are copied to it and back, which waits for that GPU.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rapt._arrays import is_on_gpu
from rapt._arrays.torch import inputs, library
from rapt._trace import evaluate as on_arrays

Tensors = Sequence[torch.Tensor]


def _answer_type(arguments: Tensors) -> torch.dtype:
    if len(arguments) == 4:
        return torch.bool
    return torch.float64 if arguments[0].dtype == torch.float64 else torch.float32


def _placed(arguments: Tensors) -> torch.Tensor:
    """The argument whose device the answers take. A number has come as a tensor on the CPU."""
    return next((x for x in arguments if is_on_gpu(x)), arguments[-1])


def _run(text: str, tables: Tensors, arguments: Tensors) -> torch.Tensor:
    tables, on_host = ([x.detach().cpu() for x in each] for each in (tables, arguments))
    arrays = [(x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True) for x in on_host]
    return torch.from_numpy(on_arrays.evaluate(text, tables, arrays)).to(_placed(arguments).device)


def _shapes(text: str, tables: Tensors, arguments: Tensors) -> torch.Tensor:
    shape = torch.broadcast_shapes(*(x.shape for x in arguments))  # type: ignore[no-untyped-call]
    return _placed(arguments).new_empty(shape, dtype=_answer_type(arguments))


def _batched(
    info: Any, axes: Any, text: str, tables: Tensors, arguments: Tensors
) -> tuple[torch.Tensor, int]:
    _, table_axes, argument_axes = axes

    def at(member: int, tensors: Tensors, axes: Sequence[int | None]) -> Tensors:
        pairs = zip(tensors, axes, strict=True)
        return [x if axis is None else x.select(axis, member) for x, axis in pairs]

    if any(axis is not None for axis in table_axes):
        answers = [
            EVALUATE(text, at(member, tables, table_axes), at(member, arguments, argument_axes))
            for member in range(info.batch_size)
        ]
        return torch.stack(answers), 0
    pairs = zip(arguments, argument_axes, strict=True)
    moved = [x[None] if axis is None else x.movedim(axis, 0) for x, axis in pairs]
    rank = max(x.ndim for x in moved)
    aligned = [x[(slice(None), *[None] * (rank - x.ndim))] for x in moved]
    return EVALUATE(text, tables, aligned), 0


_SIGNATURE = "(str text, Tensor[] tables, Tensor[] arguments) -> Tensor"
EVALUATE: Any = library.define(
    "evaluate", _SIGNATURE, _run, _shapes, _batched, library.READS_ON_HOST
)
library.LIBRARY.impl("evaluate", torch.library.fallthrough_kernel, "Autograd")


def _as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, (int, torch.SymInt)):
        return torch.full((), value, dtype=torch.int64)
    return inputs.as_tensor("a table", np.asarray(value))


def evaluate(text: str, tables: Sequence[Any], arguments: Sequence[Any]) -> torch.Tensor:
    on_arrays.check_count(text, arguments)
    tables, tensors = [_as_tensor(x) for x in tables], [_as_tensor(x) for x in arguments]
    if len(tensors) == 5:
        for tensor in (tensors[0], *tables):
            library.check_constant("a score function's score or table", tensor)
    answers: torch.Tensor = EVALUATE(text, tables, tensors)
    return answers
