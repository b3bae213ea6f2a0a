"""The operators' formulas for `FlopCounterMode`.

They are PyTorch's own for fused attention: every pair of a query and a key of one sequence counts,
hidden or not, in two matrix products going forward and in five going backward.
"""

import functools
import math
from typing import Any

import torch

from rapt._arrays import has_values
from rapt._arrays.torch import internals
from rapt._torch import schema, shapes

# How many products run over the channels of q, and how many over those of v.
_PRODUCTS = {"forward": (1, 1), "attend_cached": (1, 1), "backward": (3, 2)}


def _pairs(given: dict[str, Any]) -> Any:
    """How many one head has. Lengths that hold no values count as the longest possible."""
    q, page_table = given["q"], given.get("page_table")
    queries = math.prod(q.shape[:-3]) * shapes.tokens_and_heads(q, given["layout"])[0]
    keys = shapes.tokens_and_heads(given["k"], given["layout"])[0]
    if given["offsets"] and has_values(q):
        of_q, of_k = (offsets.long().diff() for offsets in given["offsets"])
        return int((of_q * of_k).sum())
    if given.get("kv_lengths") is not None and has_values(q):
        lengths, offsets = given["kv_lengths"].long(), given["cu_seqlens_q"]
        each = queries // max(lengths.numel(), 1) if offsets is None else offsets.long().diff()
        return int((each * lengths).sum())
    return queries * keys * (1 if page_table is None else page_table.shape[-1])


def _count(operator: Any, products: tuple[int, int], *arguments: Any, out_val: Any) -> Any:
    names = [parameter.name for parameter in operator.default._schema.arguments]
    given = dict(zip(names, arguments, strict=True))
    heads = shapes.tokens_and_heads(given["q"], given["layout"])[1]
    channels = products[0] * given["q"].shape[-1] + products[1] * given["v"].shape[-1]
    return 2 * heads * channels * _pairs(given)


def teach_counters() -> None:
    """Called before an operator runs, since a counter copies the formulas when it is made, which
    may be before the operators exist."""
    if torch.compiler.is_dynamo_compiling():
        return
    for registry in internals.flop_registries():
        for name, products in _PRODUCTS.items():
            for suffix in ("", schema.TWIN):
                operator = getattr(torch.ops.rapt, name + suffix, None)
                if operator is not None and operator not in registry:
                    registry[operator] = functools.partial(_count, operator, products)
