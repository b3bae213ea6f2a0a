"""Runs the native passes on XLA's own buffers, from a callback inside the compiled program.

The callback must not call JAX, whose program is waiting for it to return.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.experimental.buffer_callback import buffer_callback

from rapt import _cuda, _native
from rapt._arrays import kind_of, register_kind
from rapt._arrays.dlpack import DLPackKind, gpu_of
from rapt._calls import ATTEND, Call
from rapt.jax._exit import wait_at_exit
from rapt.jax._operands import Arrays, Operands, Settings

# It is given the settings, the operands, the results to fill and the inputs that want gradients.
Kernel = Callable[[Settings, Operands, Arrays, tuple[int, ...]], None]


class OnStream:
    """A buffer on a GPU, with the stream on which XLA has queued the work that fills it."""

    def __init__(self, stream: int, buffer: Any) -> None:
        self.stream = stream
        self.__dlpack__ = buffer.__dlpack__
        self.__dlpack_device__ = buffer.__dlpack_device__
        self.buffer = buffer


class _OnStreamKind(DLPackKind):
    """The kernels join XLA's stream, so neither side waits for the other."""

    description = "one of XLA's buffers"

    def view(self, name: str, array: OnStream) -> _native.Array:
        return _native.from_array(name, array.buffer)

    writable_view = view

    def queue(self, like: OnStream) -> _native.Queue:
        _cuda.prepare()
        return _native.Queue(like.stream, None, False)


register_kind(OnStream, _OnStreamKind())


def _lent(context: Any, buffers: Arrays) -> Arrays:
    if gpu_of(buffers[0]) is not None:
        return [OnStream(context.stream, buffer) for buffer in buffers]
    # C++ reads a call on NumPy's views with no help from Python.
    return [buffer.__array__() for buffer in buffers]


def _arguments(call: Call) -> _native.Arguments:
    return _native.Arguments(kind_of("q", call["q"]).lender, ATTEND, call["q"], call)


def _tangents(settings: Settings, tangents: Arrays, pushed: Arrays) -> Any:
    return lambda key, n: tangents[settings.place(key, n)], *pushed


def attend(settings: Settings, at: Operands, results: Arrays, _wanted: tuple[int, ...]) -> None:
    call = settings.joined(at.inputs)
    call["out"], call["_lse"], call["_statistics"] = results
    call["return_lse"] = True
    _native.attend(_arguments(call), True)


def push_forward(
    settings: Settings, at: Operands, results: Arrays, _wanted: tuple[int, ...]
) -> None:
    out, _, statistics = at.saved
    tangents = _tangents(settings, at.tangents, results)
    _native.push_forward(_arguments(settings.joined(at.inputs)), out, statistics, tangents, None)


def differentiate(
    settings: Settings, at: Operands, results: Arrays, wanted: tuple[int, ...]
) -> None:
    """The backward pass, or its tangent if the operands have tangents."""
    out, _, statistics = at.saved
    grad_out, grad_lse = at.cotangents
    gradients = dict(zip(wanted, results, strict=True))
    _native.differentiate(
        _arguments(settings.joined(at.inputs)), out, statistics, grad_out, grad_lse,
        lambda key, n, _type: gradients.get(settings.place(key, n)), None, False,
        tangents=_tangents(settings, at.tangents, at.pushed) if at.tangents else None,
    )  # fmt: skip


class Launch(NamedTuple):
    """A kernel, and all that it needs beside the buffers."""

    kernel: Kernel
    settings: Settings
    wanted: tuple[int, ...]

    def __call__(self, operands: Operands, result_types: Arrays) -> Arrays:
        wait_at_exit()
        leaves, tree = jax.tree.flatten(operands)
        results: Arrays = buffer_callback(functools.partial(self._run, tree), result_types)(*leaves)
        return results

    def _run(self, tree: Any, context: Any, results: Arrays, *leaves: Any) -> None:
        arrays = _lent(context, (*leaves, *results))
        operands, written = tree.unflatten(arrays[: len(leaves)]), arrays[len(leaves) :]
        # XLA may call from the user's thread or from its own. An empty context keeps
        # rapt.use_backend from reaching one pass and missing the next.
        contextvars.Context().run(self.kernel, self.settings, operands, written, self.wanted)
