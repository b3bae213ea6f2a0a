"""A CacheStep inside torch.compile, whose bookkeeping must happen as the graph runs.

The operators find their step by its ticket. Each claims to change the ticket, so that the compiler
keeps them all, and in their order.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rapt import _scalars
from rapt._arrays import check_kind
from rapt._arrays.torch.kind import TORCH
from rapt._torch import constant

# The live steps, by the number that a compiled graph holds in place of one. A WeakValueDictionary
# would run Python code as each step dies, and a Ctrl-C that came then would be lost.
_BY_TICKET: dict[int, Callable[[], Any]] = {}


def ticket_for(step: Any) -> Any:
    _BY_TICKET[id(step)] = weakref.ref(step, functools.partial(_BY_TICKET.pop, id(step)))
    return np.array([id(step)])


def _write(ticket: Tensor, layout: str, layer: int, k: Tensor, v: Tensor) -> None:
    _BY_TICKET[int(ticket)]().write(layer, k, v, layout=layout)


def _check(ticket: Tensor, layout: str, layer: int, q: Tensor, lengths: Tensor) -> Tensor:
    _BY_TICKET[int(ticket)]()._check_read(layer, q, layout)
    return lengths.clone()


_STEP = {"ticket": "Tensor(a!)", "layout": "str", "layer": "SymInt"}
_WRITE = constant.define(
    "step_write", {**_STEP, "k": "Tensor", "v": "Tensor"}, "()", _write, lambda *_: None
)
_CHECK = constant.define(
    "step_check", {**_STEP, "q": "Tensor", "lengths": "Tensor"}, "Tensor", _check,
    lambda *arguments: torch.empty_like(arguments[-1]),
)  # fmt: skip


def write(step: Any, layer: int, k: Any, v: Any, layout: object) -> None:
    check_kind("k", k, TORCH, "the cache")
    check_kind("v", v, TORCH, "the cache")
    _WRITE(torch.from_numpy(step._ticket), _scalars.layout("layout", layout), layer, k, v)


def attend(step: Any, layer: int, q: Any, options: dict[str, Any]) -> Any:
    """A graph cannot hold the pages from one operator to the next. So it checks the step again
    afterwards, and raises if another thread has ended it meanwhile."""
    check_kind("q", q, TORCH, "the cache")
    ticket, layout = torch.from_numpy(step._ticket), options.get("layout", "bshd")
    layout = _scalars.layout("layout", layout)
    # Attention takes these lengths, and so comes after the check and after the layer's write.
    lengths = _CHECK(ticket, layout, layer, q, step._lengths)
    result = step._attend(layer, q, lengths, options)
    _CHECK(ticket, layout, layer, result[0] if isinstance(result, tuple) else result, lengths)
    return result
