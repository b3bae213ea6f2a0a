"""SDPA on nested tensors. A jagged one is already in Rapt's packed form."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rapt._arrays.torch import internals
from rapt._calls import Call
from rapt._errors import ArgumentError, ArgumentTypeError
from rapt.compat._tensors import attend, has_tokens_outside_heads
from rapt.compat.sdpa._dense import attend_broadcast


class _Packed(NamedTuple):
    values: Tensor
    offsets: Tensor
    # Where the tokens lie among the nested tensor's values, if there are gaps between sequences.
    slots: Tensor | None


def attend_nested(call: Call, enable_gqa: bool) -> Tensor:
    q, k, v = call["q"], call["k"], call["v"]
    if all(tensor.layout != torch.jagged for tensor in (q, k, v)):
        calls = [{**call, "q": a, "k": b, "v": c} for a, b, c in _sequences(q, k, v)]
        outs = [attend_broadcast(own, None, enable_gqa, False) for own in calls]
        return torch.nested.as_nested_tensor(outs)

    _check_alike("key", k, q)
    _check_alike("value", v, q)
    queries, keys, values = _pack(q), _pack(k), _pack(v)
    _check_same_lengths("value", values, "key", keys)
    ragged = q._ragged_idx
    call = {**call, "q": queries.values, "k": keys.values, "v": values.values}
    if ragged == q.dim() - 2:
        call["_offsets"] = queries.offsets, keys.offsets
        tokens_first = queries.values.dim() == 3 and has_tokens_outside_heads(queries.values)
        out = attend_broadcast(call, None, enable_gqa, tokens_first, _attend_packed)
    elif ragged < q.dim() - 2:
        # Only a batch axis is ragged, so the values are one dense batch.
        _check_same_lengths("key", keys, "query", queries)
        out = attend_broadcast(call, None, enable_gqa, False)
    else:
        raise ArgumentError(f"query has shape {tuple(q.shape)}; expected a fixed head size")

    if queries.slots is not None:
        shape = list(out.shape)
        shape[ragged - 1] = q.values().shape[ragged - 1]
        out = out.new_zeros(shape).index_copy(ragged - 1, queries.slots, out)
    if out.requires_grad and not internals.is_intercepted():
        nested: Tensor = _Nest.apply(out, q.detach())
        return nested
    return _nest(out, q)


def _nest(values: Tensor, q: Any) -> Tensor:
    """With the query's own offsets, the result can be added to tensors of the query's structure."""
    return torch.nested.nested_tensor_from_jagged(
        values, q.offsets(), q.lengths(), q._ragged_idx, q._maybe_min_seqlen, q._maybe_max_seqlen
    )


class _Nest(torch.autograd.Function):
    """`_nest`, whose own backward pass PyTorch cannot differentiate."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, q: Tensor) -> Tensor:
        return _nest(values, q).detach()  # A view that is made here could not be changed in place.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.values(), None


def _sequences(q: Tensor, k: Tensor, v: Tensor) -> list[tuple[Tensor, ...]]:
    """Each sequence's q, k and v, from dense or strided nested tensors. A batch of 1 repeats."""
    sizes = [tensor.size(0) for tensor in (q, k, v)]
    batch = max(sizes)
    if any(size not in (1, batch) for size in sizes) or not q.dim() == k.dim() == v.dim() > 2:
        raise ArgumentError(
            f"query, key and value have batches of {sizes} and {[q.dim(), k.dim(), v.dim()]} axes; "
            "expected batches that broadcast, and one rank of at least 3"
        )
    parts = [tensor.unbind() * (batch if tensor.size(0) == 1 else 1) for tensor in (q, k, v)]
    return list(zip(*parts, strict=True))


def _check_alike(name: str, tensor: Any, q: Any) -> None:
    if tensor.layout != q.layout:
        raise ArgumentTypeError(
            f"{name} and query are of different layouts; expected both jagged, or neither"
        )
    if tensor.size(0) != q.size(0):
        raise ArgumentError(f"{name} has {tensor.size(0)} sequences; expected query's {q.size(0)}")
    if q.layout == torch.jagged and (tensor.dim(), tensor._ragged_idx) != (q.dim(), q._ragged_idx):
        raise ArgumentError(
            f"{name} has shape {tuple(tensor.shape)}; expected the rank and the ragged axis of "
            f"query, {tuple(q.shape)}"
        )


def _check_same_lengths(name: str, packed: _Packed, other_name: str, other: _Packed) -> None:
    # Tensors that come from one source share their offsets, which a graph then need not read.
    if packed.offsets is not other.offsets and not torch.equal(packed.offsets, other.offsets):
        raise ArgumentError(
            f"{name} has the offsets {packed.offsets.tolist()}; "
            f"expected those of {other_name}, {other.offsets.tolist()}"
        )


def _pack(tensor: Any) -> _Packed:
    values, offsets, lengths = tensor.values(), tensor.offsets(), tensor.lengths()
    if lengths is None:
        return _Packed(values, offsets, None)
    closed_up = functional.pad(lengths.cumsum(0), (1, 0))
    gaps = (offsets - closed_up)[:-1].repeat_interleave(lengths)
    slots = gaps + torch.arange(gaps.shape[0], device=gaps.device)
    return _Packed(values.index_select(tensor._ragged_idx - 1, slots), closed_up, slots)


def _attend_packed(call: Call) -> Any:
    if call["q"].dim() <= 3:
        return attend(call)
    # Packed calls have no batch axes of their own, so each entry gets a call.
    entries = zip(call["q"].unbind(), call["k"].unbind(), call["v"].unbind(), strict=True)
    return torch.stack([_attend_packed({**call, "q": q, "k": k, "v": v}) for q, k, v in entries])
