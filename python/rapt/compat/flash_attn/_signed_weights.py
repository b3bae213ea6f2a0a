"""`S_dmask`, flash-attn's aid to testing dropout: the attention weights, with dropped ones negated.

Each function takes the call's keywords, with its seed, and returns (B, H, Lq, Lk) with both lengths
rounded up. `rapt.weights` takes only a batch, so ragged sequences are padded into one. That keeps
their b, h, p and j, which are all that dropout hashes.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rapt._api.weights import weights

# flash-attn rounds both lengths up to this.
_BLOCK = 128


def of_batch(q: Tensor, k: Tensor, keywords: dict[str, Any]) -> Tensor:
    q, k = q.detach(), k.detach()  # No gradient flows through flash-attn's either.
    is_dropped = weights(q, k, **keywords) == 0
    without_dropout: dict[str, Any] = keywords | {"dropout": 0.0}
    whole = weights(q, k, **without_dropout).to(q.dtype)
    signed = torch.where(is_dropped, -whole, whole)
    return functional.pad(signed, (0, -k.shape[1] % _BLOCK, 0, -q.shape[1] % _BLOCK))


def of_packed(
    q: Tensor, k: Tensor, offsets: tuple[Tensor, Tensor], keywords: dict[str, Any]
) -> Tensor:
    return _of_ragged(_padded(q, offsets[0]), _padded(k, offsets[1]), keywords)


def of_paged(
    q: Tensor,
    k: Tensor,
    offsets: tuple[Tensor, Tensor],
    block_table: Tensor,
    keywords: dict[str, Any],
) -> Tensor:
    lengths = offsets[1].long().diff()
    longest = _longest(lengths)
    reached = block_table[:, : -(-longest // max(k.shape[1], 1))]
    keys = _rows_of(k, reached.long()).flatten(1, 2)[:, :longest]
    # An 8-bit cache has no scale here, and its numbers are exact in any wider type.
    keys = keys.to(q.dtype) if keys.dtype.itemsize == 1 else keys
    return _of_ragged(_padded(q, offsets[0]), (keys, lengths), keywords)


def _of_ragged(
    queries: tuple[Tensor, Tensor], keys: tuple[Tensor, Tensor], keywords: dict[str, Any]
) -> Tensor:
    """Each side is a batch, whose padding may hold anything, and the lengths of its sequences."""
    (q, query_lengths), (k, key_lengths) = queries, keys
    keywords = keywords | {"key_mask": _is_within(key_lengths, k.shape[1])}
    if keywords["q_start"] is None:
        keywords["q_start"] = key_lengths - query_lengths
    signed = of_batch(q, k, keywords)
    is_query = _is_within(query_lengths, signed.shape[2])
    return signed.masked_fill_(~is_query[:, None, :, None], 0)


def _padded(tokens: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    edges = torch.as_tensor(offsets, device=tokens.device).long()
    lengths = edges.diff()
    places = edges[:-1, None] + torch.arange(_longest(lengths), device=tokens.device)
    return _rows_of(tokens, places), lengths


def _rows_of(array: Tensor, numbers: Tensor) -> Tensor:
    """Padding may name any row, and a stray index would stop a GPU with an assertion."""
    return array.detach()[numbers.clamp(0, max(len(array) - 1, 0))]


def _longest(lengths: Tensor) -> int:
    return max([0, *lengths.tolist()])


def _is_within(lengths: Tensor, size: int) -> Tensor:
    return torch.arange(size, device=lengths.device) < lengths[:, None]
