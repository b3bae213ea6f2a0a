"""The passes of training and their tangents, on tensors that hold their data."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from rapt import _native
from rapt._arrays.torch.kind import TORCH, failed_allocation
from rapt._calls import ATTEND, Call, Operation
from rapt._torch import schema

# A function of (key, n) that gives an input's tangent, and the tangents of out and lse.
_Tangents = tuple[Callable[[str, int], object], object, object]

# The back ends that have run a forward pass. `ran_on` holds a place in this list.
_backends: list[str] = []

# What each forward pass built of its mask function, for as long as the memory of its `ran_on`
# lives. A graph cannot hold it, since its size depends on the data. A backward pass that is given
# a copy of `ran_on` builds it again.
_built: weakref.WeakKeyDictionary[object, _native.BlockMask] = weakref.WeakKeyDictionary()

# A GPU's `ran_on` is empty: the host could not read a name there, and one on the CPU would keep the
# pass out of the compiler's CUDA graphs. So its back end is kept in the same way. A backward pass
# that is given a copy chooses again, as the forward one did.
_gpu_backends: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()


class Saved(NamedTuple):
    """What a later pass needs of the forward one, beside the call."""

    out: torch.Tensor
    statistics: torch.Tensor
    # The back end of the backward pass, as one byte. The statistics are exact only for scores
    # that round as the forward pass's did, so this must go wherever they go: through a graph, and
    # into a recomputation.
    ran_on: torch.Tensor


class Later(NamedTuple):
    """The call of a later pass, taken apart. What that pass does not take is None, or empty."""

    keys: Sequence[str]
    tensors: Sequence[torch.Tensor]
    scalars: Call
    saved: Saved
    wanted: Sequence[bool]  # A flag for each of `tensors`.
    upstream: Sequence[Any]  # The gradients of out and lse.
    tangents: Sequence[Any]  # One for each of `tensors`, or None if that is zero.
    pushed: Sequence[Any]  # The tangents of out and lse.

    def forward_call(self) -> Call:
        return schema.join(dict(self.scalars), self.keys, self.tensors)


def spread(items: Iterable[Any], flags: Iterable[bool]) -> list[Any]:
    """The items in the places that are flagged, and None in the rest."""
    rest = iter(items)
    return [next(rest) if flag else None for flag in flags]


def arguments_of(operation: Operation, call: Call) -> _native.Arguments:
    if "_scale_array" in call:
        call = dict(call)
        call["scale"] = float(call.pop("_scale_array"))
    return _native.Arguments(TORCH.lender, operation, operation.first_of(call), call)


@functools.cache
def _number_of(backend: str) -> torch.Tensor:
    _backends.append(backend)
    return torch.frombuffer(bytearray([_backends.index(backend)]), dtype=torch.uint8)


def encode_backend(backend: str, q: torch.Tensor) -> torch.Tensor:
    if not q.is_cuda:
        return _number_of(backend).clone()
    ran_on = q.new_empty(0, dtype=torch.uint8)
    _gpu_backends[ran_on.untyped_storage()] = backend
    return ran_on


def backend_of(ran_on: torch.Tensor) -> str | None:
    if ran_on.is_cuda:
        return _gpu_backends.get(ran_on.untyped_storage())
    return _backends[int(ran_on)]


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def forward(arguments: _native.Arguments) -> list[torch.Tensor]:
    """The result, the lse if that is asked for, the statistics and `ran_on`."""
    out, lse, statistics, backend, blocks = _native.attend(arguments, True)
    ran_on = encode_backend(backend, out)
    if blocks is not None:
        _built[ran_on.untyped_storage()] = blocks
    return [out, statistics, ran_on] if lse is None else [out, lse, statistics, ran_on]


def differentiate(
    call: Call,
    saved: Saved,
    grad_out: torch.Tensor,
    grad_lse: torch.Tensor | None,
    gradient_for: Callable[[str, int, str | None], torch.Tensor | None],
    tangents: _Tangents | None = None,
) -> None:
    """Overwrites gradient_for(key, n, type) for the nth array of each key, unless that is None."""
    _native.differentiate(
        arguments_of(ATTEND, call), saved.out, saved.statistics, grad_out, grad_lse, gradient_for,
        backend_of(saved.ran_on), torch.are_deterministic_algorithms_enabled(), tangents=tangents,
    )  # fmt: skip


def _with_blocks(call: Call, saved: Saved) -> Call:
    if "_mask_text" in call or "_mask_sizes" in call:
        call["_blocks"] = _built.get(saved.ran_on.untyped_storage())
    return call


def _derivative_like(tensor: torch.Tensor, dtype: str | None = None) -> torch.Tensor:
    """Laid out as its tensor is, so that autograd need not copy it."""
    try:
        if dtype is None:
            return torch.empty_like(tensor)
        return torch.empty_like(tensor, dtype=getattr(torch, dtype))
    except (MemoryError, RuntimeError) as error:
        dtype = dtype or type_name(tensor.dtype)
        raise failed_allocation(tensor, tuple(tensor.shape), dtype, error) from error


def backward(
    call: Call,
    keys: Sequence[str],
    tensors: Sequence[torch.Tensor],
    wanted: Sequence[bool],
    saved: Saved,
    grad_out: torch.Tensor,
    grad_lse: torch.Tensor | None,
    tangents: _Tangents | None = None,
) -> list[Any]:
    """A gradient or None for each of the call's `tensors`, or with `tangents` its tangent."""
    gradients: list[Any] = [None] * len(tensors)

    def gradient_for(key: str, n: int, dtype: str | None) -> Any:
        at = keys.index(key) + n
        if wanted[at]:
            gradients[at] = _derivative_like(tensors[at], dtype)
        return gradients[at]

    differentiate(_with_blocks(call, saved), saved, grad_out, grad_lse, gradient_for, tangents)
    if "bias" not in call:
        return gradients
    # The gradient of a bias that is broadcast has been summed in a wider type.
    return [x if x is None else x.to(of.dtype) for x, of in zip(gradients, tensors, strict=True)]


def take_apart(call: Call) -> tuple[list[str], list[torch.Tensor], Call]:
    """`schema.split`, with q, k and v first. Both routes save their tensors in this order, so a
    checkpoint may replay one as the other."""
    keys, arrays, scalars = schema.split(call, ATTEND.inputs)
    return [*ATTEND.inputs, *keys], [call["q"], call["k"], call["v"], *arrays], scalars


def take_later_apart(call: Call) -> Later:
    rest = dict(call)
    saved = Saved(*[rest.pop(key) for key in schema.SAVED])
    upstream = rest.pop("_grad_out", None), rest.pop("_grad_lse", None)
    tangents = spread(rest.pop("_tangents", ()), rest.pop("_moving", ()))
    pushed = [rest.pop(key) for key in schema.PUSHED if key in rest]
    wanted = rest.pop("_wanted", ())
    return Later(*take_apart(rest), saved, wanted, upstream, tangents, pushed)


def _tangents_of(later: Later, dot_out: torch.Tensor, dot_lse: torch.Tensor) -> _Tangents:
    return lambda key, n: later.tangents[later.keys.index(key) + n], dot_out, dot_lse


def run_backward(call: Call) -> list[torch.Tensor]:
    """The kernel of the backward operator, and of its tangent."""
    later = take_later_apart(call)
    grad_out, grad_lse = later.upstream
    gradients = backward(
        later.forward_call(), later.keys, later.tensors, later.wanted, later.saved, grad_out,
        grad_lse, _tangents_of(later, *later.pushed) if later.pushed else None,
    )  # fmt: skip
    return [gradient for gradient in gradients if gradient is not None]


def empty_tangents(call: Call) -> list[torch.Tensor]:
    """Room for the results of the tangent operator."""
    return [_derivative_like(call["_result"]), _derivative_like(call["_statistics"][..., 0])]


def run_tangent(call: Call) -> list[torch.Tensor]:
    """The kernel of the tangent operator."""
    later, results = take_later_apart(call), empty_tangents(call)
    out, statistics, ran_on = later.saved
    arguments = arguments_of(ATTEND, _with_blocks(later.forward_call(), later.saved))
    tangents = _tangents_of(later, *results)
    _native.push_forward(arguments, out, statistics, tangents, backend_of(ran_on))
    return results
