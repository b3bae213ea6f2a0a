"""Runs a call's forward pass."""

from collections.abc import Callable
from typing import Any

from rapt import _native
from rapt._api import threads as _threads
from rapt._api.backends import scoped_backend
from rapt._arrays import Kind, check_kind, kind_of, viewer_for
from rapt._call import Call


def describe(
    call: Call,
    kind: Kind,
    will_run: bool = True,
    blocks: _native.BlockMask | None = None,
    first_key: int | None = None,
) -> _native.Problem:
    """Check the call and, if it will run, build its mask function. `kind` is that of its q.

    `blocks` is the mask of a call that has none of its own. `first_key` makes k and v a stretch of
    a longer sequence's keys, which starts there.
    """
    if not type(call.q) is type(call.k) is type(call.v):
        check_kind("k", call.k, kind)
        check_kind("v", call.v, kind)
    options = call.native_options(viewer_for(kind))
    if blocks is not None:
        options.set_block_mask(blocks)
    if first_key is not None:
        options.set_first_key(first_key)
    return _native.Problem(kind.lender, call.q, call.k, call.v, options, will_run)


def forward(
    call: Call,
    return_lse: bool,
    out: Any,
    describe: Callable[[Call, Kind], _native.Problem] = describe,
) -> Any:
    """The pass that keeps nothing for a backward one."""
    kind = kind_of("q", call.q)
    problem = describe(call, kind)
    out_view = None
    if out is not None:
        check_kind("out", out, kind)
        out_view = kind.writable_view("out", out)
    scoped, threads = scoped_backend.get(), _threads.current()
    result, lse = problem.attend(
        kind.lender, call.q, out_view, return_lse, call.backend, scoped, threads
    )
    if out is not None:
        kind.mark_written(out)
        result = out
    return (result, lse) if return_lse else result
