"""`attention_cached` and `write_cache` under PyTorch: straight to C++, or through an operator."""

from typing import Any

import torch

from rapt import _cached_call, _scalars
from rapt._arrays import check_kind, is_array
from rapt._arrays.torch import inputs, internals, library
from rapt._arrays.torch.kind import TORCH
from rapt._cached_call import CACHE_FIELDS, CachedCall
from rapt._call import Call
from rapt._forward import forward
from rapt._torch import calls, constant, flops, route, schema, shapes, vmap

_ATTEND_PARAMETERS = {
    "out_type": "ScalarType",
    **dict.fromkeys(CACHE_FIELDS, "Tensor?"),
    **schema.CALL,
}
_WRITE_PARAMETERS = {
    "k_cache": "Tensor(a!)",
    "v_cache": "Tensor(b!)",
    "k": "Tensor",
    "v": "Tensor",
    "slots": "Tensor",
    "k_scale": "Tensor?",
    "v_scale": "Tensor?",
    "layout": "str",
}


def _to_call(arguments: tuple[Any, ...]) -> CachedCall:
    return CachedCall(**dict(zip([*CACHE_FIELDS, *schema.CALL], arguments, strict=True)))


def _attend(out_type: torch.dtype, *arguments: Any) -> Any:
    call = _to_call(arguments)
    out = None
    if out_type is not call.q.dtype:
        shapes.check_fake(call)
        out = shapes.results(call, out_type)[0]
    return forward(call, True, out, _cached_call.describe)


def _attend_shapes(out_type: torch.dtype, *arguments: Any) -> Any:
    call = _to_call(arguments)
    constant.check_meta(q=call.q, k_cache=call.k, v_cache=call.v)
    shapes.check_fake(call)
    return shapes.results(call, out_type)[:2]


def _write_shapes(k_cache: torch.Tensor, v_cache: torch.Tensor, *_: Any) -> None:
    constant.check_meta(k_cache=k_cache, v_cache=v_cache)


def _define_attend(name: str, tags: tuple[torch.Tag, ...]) -> Any:
    results = "(Tensor, Tensor)"
    return constant.define(
        name, _ATTEND_PARAMETERS, results, _attend, _attend_shapes, vmap.one_by_one, tags
    )


_ATTEND = _define_attend("attend_cached", ())
_ATTEND_TWIN = _define_attend(f"attend_cached{schema.TWIN}", library.READS_ON_HOST)
_WRITE = constant.define("write_cache", _WRITE_PARAMETERS, "()", _cached_call.write, _write_shapes)


def _as_tensor(name: str, value: Any, first: torch.Tensor) -> torch.Tensor | None:
    if value is None and name not in ("kv_lengths", "slots"):
        return None
    if name in ("k_scale", "v_scale") and not is_array(value):
        # A product is one of the few uses for which the compiler does not pin a float's value.
        return torch.ones((), dtype=torch.float64, device=inputs.home(first)) * float(value)
    if not is_array(value):
        raise _scalars.wrong_type(name, value, "an array")
    return inputs.as_tensor(name, value)


def _check_tensors(arrays: dict[str, Any], first: str) -> None:
    for name, array in arrays.items():
        if not isinstance(array, torch.Tensor):
            check_kind(name, array, TORCH, first)


def _apply_autocast(call: Call) -> None:
    """A cache is too large to cast, so q takes its type. Over 8 bits, q takes autocast's."""
    device = inputs.device_type(call.q)
    if torch.is_autocast_enabled(device):
        is_narrow = not isinstance(call.k, torch.Tensor) or call.k.dtype.itemsize == 1
        dtype = torch.get_autocast_dtype(device) if is_narrow else call.k.dtype
        call.q = inputs.autocast(call.q, dtype, device)


def attend(call: CachedCall, return_lse: bool, out: Any) -> Any:
    if torch.is_grad_enabled():
        constant.check_untracked((*call.named_arrays().items(), ("out", out)))
    _apply_autocast(call)
    calls.complete(call)
    if not constant.needs_operator(call.q):
        with internals.profiled("rapt::attend_cached", (call.q, call.k, call.v)):
            return forward(call, return_lse, out, _cached_call.describe)

    flops.teach_counters()  # Inference mode skips the autograd kernel.
    _check_tensors({"k_cache": call.k, "v_cache": call.v}, "q")
    arguments = [_as_tensor(name, value, call.q) for name, value in call.cache_arrays().items()]
    arguments += schema.to_arguments(calls.as_tensors(call))
    operator = _ATTEND_TWIN if schema.reads_on_host(call) else _ATTEND
    result, lse = operator(route.type_for(out, call), *arguments)
    result = route.deliver(result, out)
    return (result, lse) if return_lse else result


def write(
    k_cache: Any, v_cache: Any, k: Any, v: Any, slots: Any, k_scale: Any, v_scale: Any, layout: str
) -> None:
    stored = {"k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v}
    others = {"slots": slots, "k_scale": k_scale, "v_scale": v_scale}
    if torch.is_grad_enabled():
        constant.check_untracked((*stored.items(), *others.items()))
    if k_cache.is_cuda:
        move = inputs.mover_to(k_cache)
        others = {name: move(name, x, False) for name, x in others.items()}
    if constant.needs_operator(k_cache):
        _check_tensors(stored, "k_cache")
        tensors = [_as_tensor(name, x, k_cache) for name, x in others.items()]
        _WRITE(*stored.values(), *tensors, layout)
    else:
        with internals.profiled("rapt::write_cache", (k_cache, v_cache, k, v)):
            _cached_call.write(**stored, **others, layout=layout)
