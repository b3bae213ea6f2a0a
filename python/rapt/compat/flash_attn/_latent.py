"""`qv`: the score q.k + qv.v is one product, over the channels of both side by side."""

import torch
from torch import Tensor

from rapt._arrays.torch import internals
from rapt._calls import Call
from rapt._errors import ArgumentTypeError
from rapt.compat._tensors import check_axes, check_tensor
from rapt.compat.flash_attn._storage import is_readable
from rapt.compat.flash_attn._translate import outside_autocast

_CACHES = "k_cache", "v_cache"


def join_queries(call: Call, qv: Tensor) -> None:
    q, k, v = call["q"], call["k"], call["v"]
    check_tensor("k", k)
    check_axes("v", v, *k.shape[:-1], "channels")
    check_axes("k", k, *v.shape[:-1], q.shape[-1])
    if qv.dtype != q.dtype:
        raise ArgumentTypeError(f"qv has type {qv.dtype}; expected q's, {q.dtype}")
    with outside_autocast(q):
        call["q"] = torch.cat((qv, q), -1)


def join_keys(call: Call) -> None:
    """Puts each value before its key, once the call has Rapt's names."""
    keys, values = ("k", "v") if "k" in call else _CACHES
    k, v = call[keys], call[values]
    if _follows(k, v):
        call[keys] = v.as_strided((*v.shape[:-1], v.shape[-1] + k.shape[-1]), v.stride())
        return
    if "kv_lengths" in call:
        _drop_unread(call)
    with outside_autocast(k):
        call[keys] = torch.cat((call[values], call[keys]), -1)


def _follows(k: Tensor, v: Tensor) -> bool:
    """Whether each key lies right after its value, as it does in a latent cache."""
    return bool(
        not (internals.is_intercepted() or k.requires_grad or v.requires_grad)
        and k.untyped_storage() is v.untyped_storage()
        and (k.dtype, k.stride()) == (v.dtype, v.stride())
        and k.storage_offset() == v.storage_offset() + v.shape[-1] * v.stride(-1)
    )


def _drop_unread(call: Call) -> None:
    """Keeps the pages that the table names and, if the host can read the lengths, they reach."""
    lengths, table = call["kv_lengths"], call["page_table"]
    pool, page_size = call["k_cache"].shape[:2]
    if is_readable(lengths):
        longest = max([1, *lengths.tolist()])
        call.update({name: call[name][:, :longest] for name in _CACHES})
    if table is not None:
        entries = torch.arange(table.numel(), device=table.device)
        if is_readable(lengths):
            entries = entries[(torch.arange(table.shape[1]) * page_size < lengths[:, None]).ravel()]
        if entries.shape[0] < pool:
            # A stray page keeps its number, which the smaller pool lacks too.
            named = table.ravel()[entries]
            pages = named.long().clamp(0, pool - 1)
            numbers = torch.arange(pages.shape[0], dtype=table.dtype, device=table.device)
            numbers = torch.where(pages == named, numbers, named)
            call["page_table"] = table.ravel().index_put((entries,), numbers).view(table.shape)
            call.update({name: call[name].index_select(0, pages) for name in _CACHES})
