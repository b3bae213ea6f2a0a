"""A CacheStep inside torch.compile, whose bookkeeping must happen as the graph runs.

The operators find their step by its ticket. Each claims to change the ticket, so that the compiler
keeps them all, and in their order.
"""

from typing import Any

import torch
from torch import Tensor

from rapt import _scalars
from rapt._arrays import check_kind
from rapt._arrays.torch.kind import TORCH
from rapt._paged.step import BY_TICKET, CacheStep
from rapt._torch import constant


def _write(ticket: Tensor, layer: int, k: Tensor, v: Tensor, layout: Any) -> None:
    BY_TICKET[int(ticket)]().write(layer, k, v, layout=layout)


def _check(ticket: Tensor, lengths: Tensor, layer: int, q: Tensor, layout: str) -> Tensor:
    BY_TICKET[int(ticket)]()._read(layer, q, layout, lambda: None)
    return lengths.clone()


_WRITE = constant.define(
    "step_write",
    {"ticket": "Tensor(a!)", "layer": "SymInt", "k": "Tensor", "v": "Tensor", "layout": "str"},
    "()",
    _write,
    lambda *_: None,
)
_CHECK = constant.define(
    "step_check",
    {
        "ticket": "Tensor(a!)",
        "lengths": "Tensor",
        "layer": "SymInt",
        "q": "Tensor",
        "layout": "str",
    },
    "Tensor",
    _check,
    lambda _ticket, lengths, *_: torch.empty_like(lengths),
)


def write(step: CacheStep, layer: int, k: Any, v: Any, layout: object) -> None:
    check_kind("k", k, TORCH, "the cache")
    check_kind("v", v, TORCH, "the cache")
    _WRITE(torch.from_numpy(step._ticket), layer, k, v, _scalars.layout("layout", layout))


def attend(step: CacheStep, layer: int, q: Any, options: dict[str, Any]) -> Any:
    """A graph cannot hold the pages from one operator to the next. So it checks the step again
    afterwards, and raises if another thread has ended it meanwhile."""
    check_kind("q", q, TORCH, "the cache")
    ticket, layout = torch.from_numpy(step._ticket), options.get("layout", "bshd")
    layout = _scalars.layout("layout", layout)
    # Attention takes these lengths, and so comes after the check and after the layer's write.
    lengths = _CHECK(ticket, torch.as_tensor(step._lengths), layer, q, layout)
    result = step._attend(layer, q, lengths, options)
    _CHECK(ticket, lengths, layer, result[0] if isinstance(result, tuple) else result, layout)
    return result
