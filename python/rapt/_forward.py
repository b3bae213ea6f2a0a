"""Runs a call's forward pass."""

from collections.abc import Callable
from typing import Any

from rapt import _native, _threads
from rapt._arrays import Kind, check_kind, constant_view, kind_of, view
from rapt._backends import scoped_backend
from rapt._call import Call


def describe(
    call: Call, kind: Kind, will_run: bool = True, blocks: _native.BlockMask | None = None
) -> _native.Problem:
    """Check the call and, if it will run, build its mask function. `kind` is that of its q.

    `blocks` is the mask of a call that has none of its own.
    """
    if not type(call.q) is type(call.k) is type(call.v):
        check_kind("k", call.k, kind)
        check_kind("v", call.v, kind)
    q, k, v = kind.view("q", call.q), kind.view("k", call.k), kind.view("v", call.v)
    options = call.native_options(view if kind.is_differentiable else constant_view)
    if blocks is not None:
        options.set_block_mask(blocks)
    return _native.Problem(q, k, v, options, will_run)


def forward(
    call: Call,
    return_lse: bool,
    out: Any,
    describe: Callable[[Call, Kind], _native.Problem] = describe,
) -> Any:
    """The pass that keeps nothing for a backward one."""
    kind = kind_of("q", call.q)
    problem = describe(call, kind)
    if out is None:
        result, out_view = kind.allocate(call.q, problem.out_shape, problem.query_type)
    else:
        check_kind("out", out, kind)
        result, out_view = out, kind.writable_view("out", out)
    lse = lse_view = None
    if return_lse:
        lse, lse_view = kind.allocate(call.q, problem.lse_shape, problem.sum_type)

    problem.forward(
        out_view, lse_view, None, call.backend, scoped_backend.get(), _threads.current()
    )

    if out is None:
        result = kind.adopt(call.q, result, out_view)
    else:
        kind.mark_written(out)
    return result if lse_view is None else (result, kind.adopt(call.q, lse, lse_view))
