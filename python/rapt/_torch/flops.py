"""The operators' formulas for `FlopCounterMode`.

They are PyTorch's own for fused attention: every pair of a query and a key of one sequence counts,
hidden or not, in two matrix products going forward and in five going backward. A tangent pass
counts as if q, k and v all had tangents.
"""

import functools
import math
from typing import Any

import torch

from rapt._arrays import has_values
from rapt._arrays.torch import internals
from rapt._calls import Call
from rapt._calls.operations import axes_of
from rapt._torch import schema

# How many products run over the channels of q, and how many over those of v.
_PRODUCTS = {
    schema.OPERATORS["forward"]: (1, 1),
    schema.OPERATORS["attend_cached"]: (1, 1),
    schema.OPERATORS["differentiate"]: (3, 2),
    schema.BACKWARD: (3, 2),
    schema.TANGENT: (3, 2),
    schema.BACKWARD_TANGENT: (7, 3),
}


def _pairs(call: Call, k: torch.Tensor) -> Any:
    """How many one head has. Lengths that hold no values count as the longest possible."""
    batch, _, tokens = axes_of(call, "q", call["q"])
    queries = math.prod(batch) * tokens
    if "_offsets" in call and has_values(k):
        of_q, of_k = (offsets.long().diff() for offsets in call["_offsets"])
        return int((of_q * of_k).sum())
    if "kv_lengths" in call and has_values(k):
        lengths, offsets = call["kv_lengths"].long(), call.get("cu_seqlens_q")
        each = queries // max(lengths.numel(), 1) if offsets is None else offsets.long().diff()
        return int((each * lengths).sum())
    pages = call["page_table"].shape[-1] if "page_table" in call else 1
    return queries * axes_of(call, "k", k)[2] * pages


def _count(operator: schema.Operator, *arguments: Any, out_val: Any, **scalars: Any) -> Any:
    call, (q, k, v) = operator.call_of(arguments, scalars), arguments[:3]
    of_q, of_v = _PRODUCTS[operator]
    return (
        2 * axes_of(call, "q", q)[1] * (of_q * q.shape[-1] + of_v * v.shape[-1]) * _pairs(call, k)
    )


def teach_counters() -> None:
    """Called before an operator runs, since a counter copies the formulas when it is made, which
    may be before the operators exist."""
    if torch.compiler.is_dynamo_compiling():
        return
    for registry in internals.flop_registries():
        for operator in _PRODUCTS:
            for overload in operator.overloads:
                registry.setdefault(overload.overloadpacket, functools.partial(_count, operator))
