"""`S_dmask`, flash-attn's aid to testing dropout: the softmax's terms, with dropped ones negated.

flash-attn takes each term relative to the running maximum at its block of keys. Here a row is one
block, so its largest term is 1.

`rapt.weights` takes only a batch, so ragged sequences are padded into one. That keeps their b, h, p
and j, which are all that dropout hashes.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from rapt._api.weights import weights
from rapt._calls import Call
from rapt.compat.flash_attn._translate import outside_autocast

# flash-attn rounds both lengths up to this.
_BLOCK = 128
_OPTIONS = ("scale", "causal", "q_start", "window", "softcap", "alibi", "dropout", "_seed_array")


def _get_block_size_n(device: object, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """How many keys share a maximum, which a reader of `S_dmask` asks in order to normalise it."""
    return 2**31 - 1


def signed_weights(call: Call) -> Tensor:
    """(B, H, Lq, Lk) with both lengths rounded up, for a call that has its seed."""
    options = {name: call[name] for name in _OPTIONS if name in call}
    if "_offsets" in call:
        q, query_lengths = _padded(call["q"], call["_offsets"][0])
        k, key_lengths = _padded(call["k"], call["_offsets"][1])
    elif "page_table" in call:
        q, query_lengths = _padded(call["q"], call["cu_seqlens_q"])
        k, key_lengths = _from_pages(call["k_cache"], call["page_table"], call["kv_lengths"].long())
        # An 8-bit cache has no scale here, and its numbers are exact in any wider type.
        k = k.to(q.dtype) if k.dtype.itemsize == 1 else k
    else:
        return _of_batch(call["q"], call["k"], options)
    options["key_mask"] = _is_within(key_lengths, k.shape[1])
    if "key_mask" in call:
        options["key_mask"] &= call["key_mask"][:, : k.shape[1]]
    options.setdefault("q_start", key_lengths - query_lengths)
    signed = _of_batch(q, k, options)
    is_query = _is_within(query_lengths, signed.shape[2])
    return signed.masked_fill_(~is_query[:, None, :, None], 0)


def _of_batch(q: Tensor, k: Tensor, options: Call) -> Tensor:
    q, k = q.detach(), k.detach()  # No gradient flows through flash-attn's either.
    with outside_autocast(q):
        is_dropped = weights(q, k, **options) == 0
        options["dropout"] = 0.0
        terms = weights(q, k, **options)
    if k.shape[1] > 0:
        terms = functional.normalize(terms, math.inf, -1)
    signed = torch.where(is_dropped, -terms, terms).to(q.dtype)
    return functional.pad(signed, (0, -k.shape[1] % _BLOCK, 0, -q.shape[1] % _BLOCK))


def _from_pages(pages: Tensor, table: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    longest = _longest(lengths)
    reached = table[:, : -(-longest // max(pages.shape[1], 1))]
    return _rows_of(pages, reached.long()).flatten(1, 2)[:, :longest], lengths


def _padded(tokens: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """A batch, whose padding may hold anything, and the lengths of its sequences."""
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
