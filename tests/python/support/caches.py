"""Moves the keys and values of a packed call into a cache, so that the oracle can judge it."""

import torch

import rapt
from support.arrays import poison, to_torch
from support.calls import Result
from support.oracle import spans

FLOAT8 = torch.float8_e4m3fn
FAR_OUT_OF_RANGE = 2**30


def token_scales(x, dtype):
    """The (..., Hk) scales that a write finds for (..., Hk, D)."""
    largest = x.double().nan_to_num(0, 0, 0).abs().amax(-1)
    return (largest / (127 if dtype == torch.int8 else 448)).clamp(min=2.0**-126).float()


def quantise(x, dtype, scale=1.0):
    """What a cache of `dtype` stores for (..., Hk, D). `scale` is a number, (Hk) or (..., Hk)."""
    x = x.double() / torch.as_tensor(scale, dtype=torch.float64)[..., None]
    if dtype == torch.int8:
        return x.round().clamp(-128, 127).to(dtype)
    return (x.clamp(-448, 448) if dtype == FLOAT8 else x).to(dtype)


def dequantise(stored, scale=1.0):
    return stored.double() * torch.as_tensor(scale, dtype=torch.float64)[..., None]


def with_token_scales(call, dtype):
    """A packed call in 8 bits for `in_cache`, and the call of the same meaning for the oracle."""
    narrow, exact = dict(call), dict(call)
    for name in "kv":
        scales = narrow[f"{name}_scale"] = token_scales(call[name], dtype)
        narrow[name] = quantise(call[name], dtype, scales)
        exact[name] = dequantise(narrow[name], scales)
    return narrow, exact


def bits(tensor):
    """A copy that compares equal to itself, NaN or not."""
    return tensor.contiguous().view(torch.uint8).clone()


def in_cache(call, page_size=None, heads_first=False):
    """`call`, which is packed and token-major, as the arguments of attention_cached.

    Pages are shuffled, and all that no length reaches is poisoned. With `heads_first` the memory is
    head-major, under the same shape. Scales of shape (tokens, Hk) are moved as their tokens are.
    """
    keys = spans(call["cu_seqlens_k"])
    lengths = [span.stop - span.start for span in keys]
    slots = page_size or max(lengths) + 3
    counts = [-(-length // slots) for length in lengths]
    table = torch.full((len(keys), max(counts) + 1), FAR_OUT_OF_RANGE, dtype=torch.int32)
    if page_size:
        rows = sum(counts) + 2
        for own, pages in zip(table, torch.randperm(rows)[:-2].split(counts), strict=True):
            own[: len(pages)] = pages
    else:
        rows = len(keys)
        table[:, 0] = torch.arange(rows)

    arguments = {name: call[name] for name in call.keys() - {"k", "v", "cu_seqlens_k"}}
    scales = [name for name in ("k_scale", "v_scale") if getattr(call.get(name), "ndim", 0) == 2]
    for name in ("k", "v", *scales):
        x = call[name]
        cache = torch.full((rows, slots, *x.shape[1:]), float(poison(x.dtype)), dtype=torch.float64)
        for own, span, length in zip(table, keys, lengths, strict=True):
            j = torch.arange(length)
            cache[own[j // slots].long(), j % slots] = x[span].double()
        cache = cache.transpose(1, 2).contiguous().transpose(1, 2) if heads_first else cache
        arguments[name if name in scales else f"{name}_cache"] = cache.to(x.dtype)
    arguments["kv_lengths"] = torch.tensor(lengths, dtype=torch.int32)
    return arguments | ({"page_table": table} if page_size else {})


def run_cached(arguments, backend=None):
    out, lse = rapt.attention_cached(**arguments, return_lse=True, backend=backend)
    return Result(to_torch(out), to_torch(lse))
