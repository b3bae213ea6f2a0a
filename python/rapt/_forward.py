"""Runs a call's forward pass."""

from typing import Any

from rapt import _native, _threads
from rapt._arrays import Kind, kind_of
from rapt._backends import scoped_backend
from rapt._call import Call
from rapt._errors import ArgumentTypeError


def _check_kind(name: str, array: object, kind: Kind) -> None:
    other = kind_of(name, array)
    if other is not kind:
        raise ArgumentTypeError(
            f"{name} is {other.description}; expected {kind.description}, as q is"
        )


def describe(call: Call, kind: Kind) -> _native.Problem:
    """Check the call. `kind` is that of its q."""
    _check_kind("k", call.k, kind)
    _check_kind("v", call.v, kind)
    q, k, v = kind.view("q", call.q), kind.view("k", call.k), kind.view("v", call.v)
    return _native.Problem(q, k, v, call.native_options())


def forward(call: Call, return_lse: bool, out: Any) -> Any:
    kind = kind_of("q", call.q)
    problem = describe(call, kind)
    if out is None:
        result, out_view = kind.allocate(call.q, problem.out_shape, problem.query_type)
    else:
        _check_kind("out", out, kind)
        result, out_view = out, kind.writable_view("out", out)
    lse = lse_view = None
    if return_lse:
        lse, lse_view = kind.allocate(call.q, problem.lse_shape, problem.sum_type)

    problem.forward(out_view, lse_view, call.backend, scoped_backend.get(), _threads.current())

    if out is None:
        result = kind.adopt(call.q, result, out_view)
    else:
        kind.mark_written(out)
    return result if lse_view is None else (result, kind.adopt(call.q, lse, lse_view))
