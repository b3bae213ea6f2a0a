"""`weights` and `key_weights` under PyTorch: straight to C++, or through an operator."""

from typing import Any

import torch

from rapt import _weighing
from rapt._arrays.torch import inputs, internals, library
from rapt._call import Call
from rapt._errors import UnsupportedError
from rapt._torch import calls, constant, derivatives, route, schema, shapes, vmap

_PARAMETERS = {
    "out_type": "ScalarType",
    "per_key": "bool",
    "rows": "Tensor?",
    "heads": "Tensor?",
    **schema.CALL,
}


def _allocate(call: Call, dtype: torch.dtype, per_key: bool, rows: Any, heads: Any) -> Any:
    shapes.check_fake(call)
    queries, query_heads = shapes.tokens_and_heads(call.q, call.layout)
    keys, kv_heads = shapes.tokens_and_heads(call.k, call.layout)
    chosen = (
        query_heads if heads is None else heads.numel(),
        queries if rows is None else rows.numel(),
    )
    lines = (kv_heads,) if per_key else chosen
    return call.q.new_empty((*call.q.shape[:-3], *lines, keys), dtype=dtype)


def _run(out_type: torch.dtype, per_key: bool, rows: Any, heads: Any, *arguments: Any) -> Any:
    call = schema.to_call(arguments)
    out = (
        None
        if out_type is shapes.sum_type(call)
        else _allocate(call, out_type, per_key, rows, heads)
    )
    return _weighing.weigh(call, per_key, rows, heads, out)


def _fake(out_type: torch.dtype, per_key: bool, rows: Any, heads: Any, *arguments: Any) -> Any:
    call = schema.to_call(arguments)
    constant.check_meta(q=call.q, k=call.k)
    return _allocate(call, out_type, per_key, rows, heads)


def _batched(operator: Any) -> Any:
    rule = vmap.one_by_one(lambda *arguments: (operator(*arguments),))
    return lambda *arguments: (rule(*arguments)[0][0], 0)


def _define(name: str, tags: tuple[torch.Tag, ...]) -> Any:
    return constant.define(
        name, _PARAMETERS, "Tensor", _run, _fake, _batched, tags, derivatives.record_weights
    )


_WEIGH = _define("weigh", ())
_WEIGH_TWIN = _define(f"weigh{schema.TWIN}", library.READS_ON_HOST)


def _as_tensor(name: str, choice: Any, count: int) -> torch.Tensor | None:
    """`count` may be a symbol, which this does not pin to its value."""
    if choice is None:
        return None
    if isinstance(choice, list):
        return torch.tensor(choice, dtype=torch.int64, device="cpu")
    if isinstance(choice, range):
        return choice.start + choice.step * torch.arange(len(choice), device="cpu")
    if not isinstance(choice, slice):
        return inputs.as_tensor(name, choice).detach()
    if choice.step is None or choice.step > 0:
        return torch.arange(count, device="cpu")[choice]
    # Tensors take no negative step, so the slice is mirrored.
    start, stop = [None if end is None else -1 - end for end in (choice.start, choice.stop)]
    return torch.arange(count - 1, -1, -1, device="cpu")[start : stop : -choice.step]


def _through_operator(call: Call, per_key: bool, rows: Any, heads: Any, out: Any) -> Any:
    call = calls.as_tensors(call)
    # With too few axes, the operator will refuse q.
    has_axes = call.q.ndim >= 3
    queries, query_heads = shapes.tokens_and_heads(call.q, call.layout) if has_axes else (0, 0)
    has_lists = call.q.is_cuda and (rows is not None or heads is not None)
    operator = _WEIGH_TWIN if has_lists or schema.reads_on_host(call) else _WEIGH
    result = operator(
        shapes.sum_type(call) if out is None else route.type_for(out, call),
        per_key,
        _as_tensor("rows", rows, queries),
        _as_tensor("heads", heads, query_heads),
        *schema.to_arguments(call),
    )
    return route.deliver(result, out)


def weigh(call: Call, per_key: bool, rows: Any, heads: Any, out: Any) -> Any:
    is_recording = torch.is_grad_enabled()
    is_out_tracked = is_recording and getattr(out, "requires_grad", False)
    if is_out_tracked and out.is_leaf:
        raise UnsupportedError(
            "out requires a gradient, which weights cannot carry; expected a detached tensor"
        )
    call.v = None  # So that k is cast only once.
    calls.apply_autocast(call)
    call.v = call.k
    calls.complete(call)
    is_tracked = is_out_tracked or (is_recording and call.needs_gradient())
    if constant.needs_operator(call.q) or is_tracked:
        return _through_operator(call, per_key, rows, heads, out)
    with internals.profiled("rapt::weigh", (call.q, call.k)):
        return _weighing.weigh(call, per_key, rows, heads, out)
