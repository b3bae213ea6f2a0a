"""Calls over a cache: `flash_attn_with_kvcache`, and packed queries with a `block_table`.

On the CPU the checks of an append read lengths, which a graph cannot. So the append and the
attention after it are one operator to the compiler.

flash-attn takes these calls in grad mode though it has no gradient for them, and so does the
drop-in. But where flash-attn's gradients would be missing or wrong, a backward pass raises.
"""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor

from rapt import _native, _scalars
from rapt._calls import ATTEND_CACHED, WRITE_CACHE, Call
from rapt._errors import ArgumentError, UnsupportedError
from rapt._torch import constant, passes, shapes
from rapt.compat._count import served
from rapt.compat._tensors import check_axes, check_tensor, is_autocast
from rapt.compat.flash_attn._places import Arguments, Places
from rapt.compat.flash_attn._translate import PACKED, Result, serve
from rapt.compat.flash_attn.layers._rotation import rotate

_OPTIONAL_TENSORS = Arguments._fields[3:12]


def attend_paged(call: Call, block_table: Tensor, return_probs: bool) -> Result:
    k, v, (queries, keys) = call.pop("k"), call.pop("v"), call.pop("_offsets")
    check_axes("k", k, "pages", "page size", "heads", "channels")
    check_axes("v", v, "pages", "page size", "heads", "channels")
    check_axes("block_table", block_table, "batch", "pages")
    check_axes("cu_seqlens_k", keys, block_table.shape[0] + 1)
    call = {**call, "k_cache": k, "v_cache": v, "kv_lengths": keys.diff()}
    call["page_table"], call["cu_seqlens_q"] = block_table, queries
    arguments = ATTEND_CACHED, call, PACKED, return_probs
    result: Result = _without_gradient((call["q"], k, v), serve, arguments)
    return result


def as_lengths(cache_seqlens: Any, q: Tensor) -> Tensor | None:
    check_tensor("q", q)
    if cache_seqlens is None or isinstance(cache_seqlens, Tensor):
        return cache_seqlens
    length = _scalars.integer("cache_seqlens", cache_seqlens)
    return torch.full(q.shape[:1], length, dtype=torch.int64, device=q.device)


def append_and_attend(tensors: tuple[Any, ...], options: Call, interleaved: bool) -> Any:
    """The output and Rapt's lse, from the leading `Arguments` and Rapt's keywords."""
    window = options.get("window")
    arguments: tuple[Any, ...] = (
        *tensors, options.get("alibi"), options.get("scale"), options.get("softcap"),
        None if window is None else list(_scalars.sides("window_size", window)),
        _scalars.flag("causal", options.get("causal", False)),
        _scalars.flag("rotary_interleaved", interleaved),
    )  # fmt: skip
    call = Arguments(*arguments)
    _check_shapes(call)
    run = _run
    if constant.needs_operator(call.q):
        run = _READ if call.k is None else _APPEND
    if is_autocast(call.q):
        with torch.autocast(call.q.device.type, enabled=False):
            results = _without_gradient(arguments, run, arguments)
    else:
        results = _without_gradient(arguments, run, arguments)
    served("flash_attn")
    return results


def _check_shapes(call: Arguments) -> None:
    """The checks that read no values."""
    check_axes("q", call.q, "batch", "tokens", "heads", "channels")
    check_axes("k_cache", call.k_cache, "rows", "slots", "heads", "channels")
    check_axes("v_cache", call.v_cache, "rows", "slots", "heads", "channels")
    given = [name for name in _OPTIONAL_TENSORS if getattr(call, name) is not None]
    for name in given:
        check_tensor(name, getattr(call, name))
    for name, needed in (
        ("k", "v"), ("v", "k"), ("k", "cache_seqlens"),
        ("rotary_cos", "rotary_sin"), ("rotary_sin", "rotary_cos"), ("rotary_cos", "k"),
    ):  # fmt: skip
        if name in given and needed not in given:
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


def _rotated(call: Arguments, x: Tensor, rows: Tensor) -> Tensor:
    return rotate(x, call.rotary_cos[rows], call.rotary_sin[rows], call.rotary_interleaved)


def _run(*arguments: Any) -> Any:
    call = Arguments(*arguments)
    q, k, v = call.q, call.k, call.v
    places = Places(call, not q.is_cuda)

    # Positions matter only by their differences, so padding is keys that do not exist.
    key_mask = None if call.cache_leftpad is None else places.key_mask()

    if call.rotary_cos is not None:
        if k.dtype is call.k_cache.dtype is torch.float8_e4m3fn:
            # A rotation may leave float8's range, which the write must get to see.
            k, v = k.float(), v.float() if v.dtype is k.dtype else v
        is_ordered = call.causal or call.window is not None
        q = _rotated(call, q, places.rotary_rows(q.shape[1], is_ordered))
        k = _rotated(call, k, places.rotary_rows(k.shape[1], True))

    attention = passes.arguments_of(ATTEND_CACHED, {
        "q": q, "k_cache": call.k_cache, "v_cache": call.v_cache, "kv_lengths": places.lengths(),
        "page_table": places.page_table(), "causal": call.causal, "window": call.window,
        "key_mask": key_mask, "scale": call.softmax_scale, "softcap": call.softcap,
        "alibi": call.alibi_slopes, "return_lse": True,
    })  # fmt: skip
    if k is not None:
        # What attention would refuse, a page out of range included, is refused before the append.
        _native.explain(attention)
        write = {"k_cache": call.k_cache, "v_cache": call.v_cache, "k": k, "v": v}
        _native.write_cache(passes.arguments_of(WRITE_CACHE, {**write, "slots": places.slots()}))
    return _native.attend(attention)


def _shapes(q: Tensor, k_cache: Tensor, v_cache: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    shapes.check_devices({"q": q, "k_cache": k_cache, "v_cache": v_cache})
    batch, tokens, heads, _channels = q.shape
    return (
        q.new_empty((batch, tokens, heads, v_cache.shape[-1])),
        q.new_empty((batch, heads, tokens), dtype=torch.promote_types(q.dtype, torch.float32)),
    )


def _define(name: str, k_cache: str, v_cache: str) -> Any:
    optional = ["Tensor?"] * len(_OPTIONAL_TENSORS)
    kinds = ["Tensor", k_cache, v_cache, *optional, "float?", "float?", "SymInt[]?", "bool", "bool"]
    parameters = dict(zip(Arguments._fields, kinds, strict=True))
    return constant.define(name, parameters, "(Tensor, Tensor)", _run, _shapes)


_READ = _define("flash_kvcache", "Tensor", "Tensor")
_APPEND = _define("flash_kvcache_append", "Tensor(a!)", "Tensor(b!)")


def _refuse(gradient: Tensor) -> NoReturn:
    raise UnsupportedError(
        "a gradient has reached the result of attention over a KV cache or a block_table, and "
        "cannot pass through it; expected a detached result, or a call without a cache"
    )


# The compiler traces every backward pass, so an operator makes it raise only in one that runs.
_REFUSE = constant.define(
    "refuse_gradient", {"gradient": "Tensor"}, "Tensor", _refuse, lambda x: x.new_empty(())
)


class _DeadEnd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *tracked: Tensor) -> Tensor:
        ctx.kinds = [(tensor.shape, tensor.dtype) for tensor in tracked]
        return result.clone()  # An input that came back as it is could not be changed in place.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        never = _REFUSE(gradient.detach())
        return None, *(never.to(dtype).expand(shape) for shape, dtype in ctx.kinds)


def _without_gradient(
    inputs: Iterable[object], run: Callable[..., Any], arguments: tuple[Any, ...]
) -> Any:
    """The tensor, or tensors, that `run(*arguments)` makes of `inputs`."""
    # The compiler refuses a function that is given one tensor twice.
    tracked: list[Tensor] = []
    for each in inputs if torch.is_grad_enabled() else ():
        if isinstance(each, Tensor) and each.requires_grad and not any(each is x for x in tracked):
            tracked.append(each)
    if not tracked:
        return run(*arguments)
    with torch.no_grad():
        results = run(*arguments)
    end: Callable[..., Tensor] = _DeadEnd.apply
    if isinstance(results, Tensor):
        return end(results, *tracked)
    return tuple(end(result, *tracked) for result in results)
