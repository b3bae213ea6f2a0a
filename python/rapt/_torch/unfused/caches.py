"""Writes to a KV cache, and the decoding step of flash_attn_with_kvcache."""

import contextlib
import math

import torch
from torch import Tensor

from rapt._calls import ATTEND_CACHED, WRITE_CACHE, Call
from rapt._errors import ArgumentError
from rapt._torch.shapes import sum_type
from rapt._torch.unfused import checks, forward
from rapt._torch.unfused.chunks import heads_first, placed

# For each 8-bit type: its largest number, and the top scale of src/portable/token_scale.hpp.
_RANGES = {
    torch.int8: (127, float.fromhex("0x1.020406p121")),
    torch.float8_e4m3fn: (448, float.fromhex("0x1.249248p119")),
}
_SCALES = ("k_scale", "v_scale")
_ROUNDS_TO_FLOAT8 = 464  # The last number that rounds to 448.


def _tokens_first(call: Call, x: Tensor) -> Tensor:
    return heads_first(call, x).transpose(-3, -2)


def _bits(x: Tensor) -> Tensor:
    """Few devices can index float8."""
    return x.view(torch.uint8) if x.itemsize == 1 else x


def _converted(call: Call, side: str, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """(tokens, heads, channels) as the cache holds them, and their token scales if it has those."""
    dtype, scale = call[f"{side}_cache"].dtype, call.get(f"{side}_scale")
    finds = scale is not None and scale.ndim == 3
    if x.dtype == dtype and (scale is None or dtype in _RANGES):
        return x, x.new_ones((*x.shape[:-1], 1), dtype=torch.float32) if finds else None
    x = x.to(torch.promote_types(sum_type(x), sum_type(call[f"{side}_cache"])))
    if dtype not in _RANGES:
        return (x if scale is None else x / placed(scale, x.device, x.dtype).view(-1, 1)).to(
            dtype
        ), None
    (end, most), is_finite = _RANGES[dtype], x.isfinite()
    sizes = torch.where(is_finite, x.abs(), 0)
    if (
        (not is_finite.all())
        if dtype == torch.int8
        else scale is None and (sizes > _ROUNDS_TO_FLOAT8).any()
    ):
        checks.raise_fault_of_write(WRITE_CACHE, call)
    if finds:
        scale = (sizes.amax(-1, keepdim=True) / end).clamp(2.0**-126, most).float()
    if scale is not None:
        x = x / (scale if finds else placed(scale, x.device, x.dtype).view(-1, 1))
    if dtype == torch.int8:
        x = x.round().clamp(-end - 1, end)
    else:
        x = torch.where(is_finite, x.clamp(-end, end), math.nan)
    return x.to(dtype), scale if finds else None


def _is_v_in_k(call: Call, host: Call, k: Tensor, v: Tensor) -> bool:
    """Whether v_cache is some channels of k_cache. The twin on the host lacks the tokens."""
    keys, values = call["k_cache"], call["v_cache"]
    if keys.untyped_storage() is not values.untyped_storage() or keys.stride() != values.stride():
        return False
    first, rest = divmod(values.storage_offset() - keys.storage_offset(), keys.stride(-1) or 1)
    if rest != 0 or not 0 <= first <= keys.shape[-1] - values.shape[-1]:
        return False
    k_scale, v_scale = (host.get(key, torch.ones(1, device="cpu")) for key in _SCALES)
    if 3 in (k_scale.ndim, v_scale.ndim):
        memories = [call[key].untyped_storage() for key in _SCALES if key in call]
        is_alike = len(memories) == 2 and memories[0] is memories[1]
        is_alike = is_alike and len({call[key].storage_offset() for key in _SCALES}) == 1
    else:
        is_alike = bool((k_scale == v_scale).all())
    shared = k[..., first : first + v.shape[-1]]
    if not (is_alike and torch.equal(*(x.contiguous().view(torch.uint8) for x in (shared, v)))):
        raise ArgumentError(
            f"v_cache is k_cache's channels from {first} on, but v or v_scale differs from k's; "
            "expected the same numbers and scales"
        )
    return True


def write(call: Call, host: Call) -> None:
    slots, device = host["slots"].long().reshape(-1), call["k_cache"].device
    kept = (slots >= 0).nonzero()[:, 0]
    if len(kept) == 0 or call["k"].numel() == 0:
        return
    size = _tokens_first(call, call["k_cache"]).shape[1]
    kept, rows, places = torch.stack([kept, slots[kept] // size, slots[kept] % size]).to(device)
    given = {
        side: _bits(_tokens_first(call, call[side])).flatten(0, -3)[kept].view(call[side].dtype)
        for side in "kv"
    }
    if _is_v_in_k(call, host, *given.values()):
        del given["v"]
    # Both are converted first, so that nothing is written if either is refused.
    stores = {side: _converted(call, side, tokens) for side, tokens in given.items()}
    with torch.inference_mode() if call["k_cache"].is_inference() else contextlib.nullcontext():
        for side, (tokens, scales) in stores.items():
            _bits(_tokens_first(call, call[f"{side}_cache"]))[rows, places] = _bits(tokens)
            if scales is not None:
                _tokens_first(call, call[f"{side}_scale"][..., None])[rows, places] = scales


def _rotated(call: Call, x: Tensor, positions: Tensor) -> Tensor:
    # A rotation may leave an 8-bit type's range, which the write must get to see.
    wide, dtype = x.to(sum_type(x), copy=True), torch.float32 if x.itemsize == 1 else x.dtype
    cos, sin = (
        placed(table[positions.to(table.device)], x.device, wide.dtype)[:, :, None]
        for table in (call["rotary_cos"], call["rotary_sin"])
    )
    pairs = cos.shape[-1]
    halves = slice(0, pairs), slice(pairs, 2 * pairs)
    if call.get("rotary_interleaved", True):
        halves = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    a, b = (wide[..., half] for half in halves)
    wide[..., halves[0]], wide[..., halves[1]] = a * cos - b * sin, a * sin + b * cos
    return wide.to(dtype)


def step(call: Call, host: Call) -> tuple[Tensor, ...] | list[Tensor]:
    """Rotates, appends and attends, by the rules of portable/append.hpp."""
    q, k, size = call["q"], call.get("k"), call["k_cache"].shape[1]
    rows = host.get("cache_batch_idx", torch.arange(len(q), device="cpu")).long()
    pages = host["block_table"].long()[rows] if "block_table" in call else rows[:, None]
    filled = torch.as_tensor(host.get("cache_seqlens", pages.shape[1] * size), device="cpu")
    filled, new = filled.long().expand(len(q))[:, None], 0 if k is None else k.shape[1]
    if k is not None:
        places = filled + torch.arange(new, device="cpu")
        if "rotary_cos" in call:
            is_ordered = call.get("causal") or "window" in call
            of_q = filled + torch.arange(q.shape[1], device="cpu") * bool(is_ordered)
            q, k = _rotated(call, q, of_q), _rotated(call, k, places)
        slots = {"slots": pages.gather(1, places // max(size, 1)) * size + places % max(size, 1)}
        write({key: call[key] for key in ("k_cache", "v_cache", "v")} | {"k": k} | slots, slots)

    reading = {key: call[key] for key in call if key in ATTEND_CACHED.keys}
    reading |= {"q": q, "kv_lengths": filled[:, 0] + new, "return_lse": True}
    if "block_table" in call or "cache_batch_idx" in call:
        reading["page_table"] = pages
    if "cache_leftpad" in call:
        keys = torch.arange(pages.shape[1] * size, device="cpu")
        reading["key_mask"] = (keys >= host["cache_leftpad"].long()[:, None]).to(q.device)
    results = forward.attend(reading, reading)
    return results if k is None else tuple(results)
