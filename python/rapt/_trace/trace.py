"""Traces a function, or reuses an earlier trace if a guard proves that the two would be alike."""

from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any

from rapt._arrays import has_torch
from rapt._errors import wrong_type
from rapt._scalars import is_compiling
from rapt._trace import eager
from rapt._trace.guards import Guard, guard_for
from rapt._trace.table import contents
from rapt._trace.tape import identity_of
from rapt._trace.traced import Traced, has_been_traced

# A trace is kept as its text, and the place of each table among the arrays that the guard returns.
# The places are None if those arrays are the tables. An empty text marks a trace that cannot be
# reused. A guard that is not complete has no traces.
Traces = dict[Hashable, tuple[str, tuple[int, ...] | None]]

_MOST_GUARDS_PER_CODE = 16
_MOST_BYTES = 1 << 24
_BYTES_PER_ENTRY = 1 << 12

# The key is the id of the code. Threads need no lock, since each dict is read or written in one
# step, and an entry that a race loses is merely made again.
_cache: dict[int, tuple[tuple[Guard, Traces | None], ...]] = {}
_cached_bytes = 0
_modes: Callable[[], Hashable] | None = None
_swap_callback: Callable[[Any], Any] | None = None


def trace_mask(function: Any, name: str = "mask", *, device: Any = None) -> Traced:
    """`function(b, h, q_idx, kv_idx)` as data. Errors call it `name`.

    Its arguments seem to lie on `device`, since a function may make tensors there, and combine them
    with those that it has captured. None is the CPU.
    """
    return _trace(function, name, True, False, device)


def trace_score(
    function: Any, name: str = "score_mod", *, in_float64: bool = False, device: Any = None
) -> Traced:
    """`function(score, b, h, q_idx, kv_idx)` as data, as in `trace_mask`."""
    return _trace(function, name, False, in_float64, device)


def _trace(function: Any, name: str, is_mask: bool, in_float64: bool, device: Any) -> Traced:
    global _modes, _swap_callback
    if has_been_traced(function):
        return function
    if not callable(function):
        raise wrong_type(name, function, eager.expected(is_mask))
    is_compiled = is_compiling()
    if not is_compiled and _modes is None and has_torch():
        from rapt._trace.torch import watch

        _swap_callback, _modes = watch.swap_callback, watch.modes
    if not is_compiled and _swap_callback is not None:
        # After a graph break, Dynamo would try to compile the guards and the tracer.
        _swap_callback(is_compiled := _swap_callback(None))
    if is_compiled:
        from rapt._trace.torch import capture

        return capture.trace(function, name, is_mask, in_float64, device)

    code = id(function.__code__ if type(function) is FunctionType else type(function))
    for guard, traces in _cache.get(code, ()):  # noqa: B007 (the one that passes is used below)
        if found := guard(function):
            break
    else:
        guard, is_complete = guard_for(function)
        traces = {} if is_complete else None
        _make_room(0)
        _cache[code] = ((guard, traces), *_cache.get(code, ()))[:_MOST_GUARDS_PER_CODE]
        found = guard(function)
    if traces is None or found is None:
        return eager.trace(function, name, is_mask, in_float64, device)
    key, arrays = (found[0], is_mask, in_float64, device, _modes and _modes()), found[1]
    if (entry := traces.get(key)) is None:
        contents.were_read = False
        traced = eager.trace(function, name, is_mask, in_float64, device, is_guarded=True)
        # The function itself, or another thread, may have changed what the guard reads.
        after = guard(function)
        if after and after[0] == found[0] and list(map(id, after[1])) == list(map(id, arrays)):
            _make_room(len(traced.text))
            traces[key] = ("", None) if contents.were_read else _entry(traced, arrays)
        return traced
    text, places = entry
    if not text:
        return eager.trace(function, name, is_mask, in_float64, device, is_guarded=True)
    return Traced(text, arrays if places is None else tuple([arrays[at] for at in places]))


def _entry(traced: Traced, arrays: tuple[Any, ...]) -> tuple[str, tuple[int, ...] | None]:
    by_id = {id(array): at for at, array in enumerate(arrays)}
    places = tuple(by_id.get(id(table), -1) for table in traced.tables)
    # A table that the function made would have to be kept. Two views that were traced as one table
    # may be different memory next time.
    if -1 in places or len(set(map(identity_of, arrays))) < len(arrays):
        return "", None
    return traced.text, None if places == tuple(range(len(arrays))) else places


def _make_room(size: int) -> None:
    global _cached_bytes
    _cached_bytes += size + _BYTES_PER_ENTRY
    if _cached_bytes > _MOST_BYTES:
        _cache.clear()
        _cached_bytes = 0
