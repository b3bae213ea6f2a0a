"""The forward pass, the weights and merging."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rapt._arrays.torch import internals
from rapt._arrays.torch.kind import has_kernels
from rapt._calls import ATTEND, MERGE, WEIGH, WEIGH_KEYS, Call
from rapt._torch import UNFUSED, passes, shapes
from rapt._torch.unfused.chunks import (
    ALL,
    Chunk,
    Part,
    grouped,
    heads_first,
    is_finite,
    over_keys,
    parts_of,
)

# With any of these, SDPA's result would differ, or it would need an array over all the pairs.
_BEYOND_SDPA = (
    "mask", "key_mask", "new_token_mask", "_mask_text", "_mask_bytes", "_score_text", "bias",
    "softcap", "alibi", "sinks",
)  # fmt: skip


def fused(part: Part, q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
    """The part's result from PyTorch's fused kernel, if one gives it.

    PyTorch's choice depends on whether q, k and v need gradients, which some kernels lack.
    """
    call = part.call
    if any(key in call for key in _BEYOND_SDPA) or call.get("dropout") or part.scale <= 0:
        return None
    if q.dtype != k.dtype or q.dtype != v.dtype or part.columns == 0:
        return None
    if part.left is not None and part.most_start + part.rows - 1 > part.left:
        return None
    is_causal = part.right is not None and part.least_start + part.right < part.columns - 1
    if is_causal and not part.least_start == part.most_start == -(part.right or 0):
        return None
    options = {"is_causal": is_causal, "scale": part.scale, "enable_gqa": part.heads != k.shape[-3]}
    batched = [x.reshape(-1, *x.shape[-3:]) for x in (q, k, v)]
    # Those kernels have other rules for what is not finite.
    if not (internals.has_fused_sdpa(*batched, **options) and is_finite(q, k, v)):
        return None
    # The function of this name may have been rerouted to Rapt.
    out: Tensor = torch.ops.aten.scaled_dot_product_attention(*batched, **options)
    return out.reshape(*q.shape[:-1], -1)


def _attend(chunk: Chunk, is_plain: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The result, each row's maximum and its sum. If `is_plain`, no NaN in v needs hiding."""
    z = chunk.logits(chunk.terms())
    weights, top, total = chunk.softmax(z)
    if (survival := chunk.survival()) is not None:
        weights = weights * survival
    sums = over_keys(weights, chunk.v, None if is_plain else z != -math.inf)
    return sums / torch.where(total == 0, 1, total), top, total


def attend(call: Call, host: Call) -> list[Tensor]:
    q, saves = call["q"], call.get("_saves")
    operation_call = {**call, "return_lse": True, "_saves": True}
    out, lse, statistics, _ = (x.zero_() for x in shapes.allocate(ATTEND, operation_call))
    statistics[..., 0] = -math.inf
    # This back end's later passes need no statistics. But on a GPU that has kernels, a backward
    # pass may choose again.
    may_fuse = not (call.get("return_lse") or (saves and q.is_cuda and has_kernels(q)))
    for part in parts_of(call, host):
        own = part.of_queries(out)
        whole = fused(part, part.q, part.k, part.v) if may_fuse and out.dtype == q.dtype else None
        if whole is not None and is_finite(own.copy_(whole)):
            continue
        is_plain = part.v.itemsize > 1 and is_finite(part.v)
        for chunk in part.chunks():
            own[..., chunk.rows, :], *both = _attend(chunk, is_plain or is_finite(chunk.v))
            statistics[part.queries][..., chunk.rows, :] = torch.cat(both, -1)
    results = [out]
    if call.get("return_lse"):
        results.append(lse.copy_(statistics[..., 0] + statistics[..., 1].log()))
    if saves:
        results += [statistics, passes.encode_backend(UNFUSED, q).to(q.device)]
    return results


def attend_whole(call: Call) -> list[Tensor]:
    """As one chunk, and without reading a value or fixing a length."""
    part = Part(call, None, None, ..., ...)
    chunk = Chunk(part, slice(0, part.rows), slice(0, part.columns))
    hides = chunk.visible is not None or "bias" in call or "_score_text" in call
    out, top, total = _attend(chunk, is_plain=not hides)
    out = heads_first(call, out).to(getattr(torch, call.get("_out_type", ""), call["q"].dtype))
    out = out if call.get("_transposed") else out.contiguous()
    return [out, (top + total.log())[..., 0]] if call.get("return_lse") else [out]


def _weights(call: Call, host: Call, *choice: Any) -> Iterator[tuple[Chunk, Tensor]]:
    for part in parts_of(call, host):
        for chunk in part.chunks(*choice):
            z = chunk.logits(chunk.terms())
            weights, _, total = chunk.softmax(z)
            weights = torch.where(z == -math.inf, 0, weights / total)
            if (survival := chunk.survival()) is not None:
                weights = torch.where(survival == 0, 0, weights * survival)
            yield chunk, weights


def weigh(call: Call, host: Call) -> list[Tensor]:
    out = shapes.allocate(WEIGH, call)[0].zero_()
    if out.numel() == 0:
        return [out]
    count, length = heads_first(call, call["q"]).shape[-3:-1]
    rows = host["rows"].long().reshape(-1) % length if "rows" in call else None
    chosen = (host["heads"].long().reshape(-1) % count).tolist() if "heads" in call else []
    places = [(slice(n, n + 1), slice(h, h + 1)) for n, h in enumerate(chosen)] or [(ALL, ALL)]
    for place, heads in places:
        first = 0
        for chunk, weights in _weights(call, host, rows, heads):
            last = first + weights.shape[-2]
            out[..., place, first:last, chunk.keys] = weights.to(out.dtype)
            first = last
    return [out]


def weigh_keys(call: Call, host: Call) -> list[Tensor]:
    (out,) = shapes.allocate(WEIGH_KEYS, call)
    totals = torch.zeros_like(out, dtype=shapes.sum_type(call["q"]))
    for chunk, weights in _weights(call, host):
        totals[..., chunk.keys] += grouped(weights, chunk.k).sum(-2)
    return [out.copy_(totals)]


def merge(call: Call, _host: Call) -> list[Tensor]:
    lses = torch.stack(call["lses"])[..., None]
    top = lses.amax(0)
    weights = (lses - torch.where(top == -math.inf, 0, top)).exp()
    total = weights.sum(0)
    sums: Any = sum(
        # An empty part may hold anything.
        torch.where(lses[n] == -math.inf, 0, heads_first(call, output) * weights[n])
        for n, output in enumerate(call["outputs"])
    )
    out = heads_first(call, sums / torch.where(total == 0, 1, total))
    return [out.to(MERGE.first_of(call).dtype).contiguous(), (top + total.log())[..., 0]]
