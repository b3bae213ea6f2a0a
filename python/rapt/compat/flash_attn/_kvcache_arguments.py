"""The arguments of `flash_attn_with_kvcache`, and the checks that read none of their values."""

from typing import Any, NamedTuple

from torch import Tensor

from rapt._errors import ArgumentError
from rapt.compat._tensors import check_axes, check_tensor


class Arguments(NamedTuple):
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    k: Any
    v: Any
    rotary_cos: Any
    rotary_sin: Any
    cache_seqlens: Any
    cache_batch_idx: Any
    cache_leftpad: Any
    block_table: Any
    alibi_slopes: Any
    softmax_scale: float | None
    softcap: float | None
    window: list[int] | None
    causal: bool
    rotary_interleaved: bool


OPTIONAL_TENSORS = Arguments._fields[3:12]


def check_shapes(call: Arguments) -> None:
    check_axes("q", call.q, "batch", "tokens", "heads", "channels")
    check_axes("k_cache", call.k_cache, "rows", "slots", "heads", "channels")
    check_axes("v_cache", call.v_cache, "rows", "slots", "heads", "channels")
    for name in OPTIONAL_TENSORS:
        if getattr(call, name) is not None:
            check_tensor(name, getattr(call, name))
    for name, needed in (
        ("k", "v"), ("v", "k"), ("k", "cache_seqlens"),
        ("rotary_cos", "rotary_sin"), ("rotary_sin", "rotary_cos"), ("rotary_cos", "k"),
    ):  # fmt: skip
        if getattr(call, name) is not None and getattr(call, needed) is None:
            raise ArgumentError(f"{name} is given without {needed}; expected both")

    batch = call.q.shape[0]
    if call.k is not None:
        check_axes("k", call.k, batch, "new tokens", "heads", "channels")
        check_axes("v", call.v, batch, call.k.shape[1], "heads", "channels")
    if call.rotary_cos is not None:
        check_axes("rotary_cos", call.rotary_cos, "positions", "pairs")
        check_axes("rotary_sin", call.rotary_sin, *call.rotary_cos.shape)
    if call.block_table is not None:
        rows = batch if call.cache_batch_idx is None else "rows"
        check_axes("block_table", call.block_table, rows, "pages")
