"""`S_dmask`, flash-attn's aid to testing dropout: the attention weights, with dropped ones negated.

Rapt stores neither weights nor the dropout pattern. But attention over one-hot values returns
the weights themselves, so they are read from the very kernel that made the output.
"""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

# flash-attn rounds both lengths up to this. It is also how many keys one call reads.
_BLOCK = 128


@torch.no_grad()
def signed_weights(
    kernel: Callable[..., Tensor], q: Tensor, k: Tensor, offsets: tuple[Tensor, Tensor] | None
) -> Tensor:
    """(B, H, Lq, Lk), both lengths rounded up. `kernel(v)` repeats the call with other values."""
    rows: list[tuple[slice | int, ...]]
    if offsets is None:
        rows = [(b,) for b in range(len(q))]
        longest_query, longest_key = q.shape[1], k.shape[1]
        key_numbers = torch.arange(longest_key, device=k.device)
    else:
        queries, keys = ([*itertools.pairwise(map(int, edges))] for edges in offsets)
        rows = [(slice(first, end),) for first, end in queries]
        longest_query, longest_key = (
            max((end - first for first, end in spans), default=0) for spans in (queries, keys)
        )
        key_numbers = torch.zeros(len(k), dtype=torch.int64, device=k.device)
        for first, end in keys:
            key_numbers[first:end] = torch.arange(end - first, device=k.device)

    result = q.new_zeros(len(rows), q.shape[-2], _round_up(longest_query), _round_up(longest_key))
    for first in range(0, longest_key, _BLOCK):
        columns = torch.arange(first, first + _BLOCK, device=k.device)
        one_hot = (key_numbers[:, None, None] == columns).to(k.dtype).expand(*k.shape[:-1], -1)
        weights = kernel(one_hot, dropout=0.0)
        signed = torch.where(kernel(one_hot) == 0, -weights, weights)
        for b, own in enumerate(rows):
            block = signed[own].transpose(0, 1)
            result[b, :, : block.shape[1], first : first + _BLOCK] = block
    return result


def _round_up(length: int) -> int:
    return -(-length // _BLOCK) * _BLOCK
