"""The two passes of training, on tensors that hold their data."""

import weakref
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch

from rapt import _native
from rapt._api import threads as _threads
from rapt._api.backends import scoped_backend
from rapt._arrays.torch.kind import TORCH, failed_allocation
from rapt._call import Call
from rapt._forward import describe

BACKEND_BYTES = 32

# What each forward pass built of its mask function, for as long as the memory of its `ran_on`
# lives. A graph cannot hold it, since its size depends on the data. A backward pass that is given
# a copy of `ran_on` builds it again.
_built: weakref.WeakKeyDictionary[object, _native.BlockMask] = weakref.WeakKeyDictionary()

# A GPU's `ran_on` is empty: the host could not read a name there, and one on the CPU would keep the
# pass out of the compiler's CUDA graphs. So its back end is kept in the same way. A backward pass
# that is given a copy chooses again, as the forward one did.
_gpu_backends: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()


class Saved(NamedTuple):
    """What the backward pass needs of the forward one, beside the call."""

    out: torch.Tensor
    statistics: torch.Tensor
    # The name of the backward pass's back end, as bytes. The statistics are exact only for scores
    # that round as the forward pass's did, so this must go wherever they go: through a graph, and
    # into a recomputation.
    ran_on: torch.Tensor


def encode_backend(backend: str, q: torch.Tensor) -> torch.Tensor:
    if q.is_cuda:
        ran_on = q.new_empty(0, dtype=torch.uint8)
        _gpu_backends[ran_on.untyped_storage()] = backend
        return ran_on
    padded = backend.ljust(BACKEND_BYTES).encode()
    return torch.tensor(list(padded), dtype=torch.uint8, device="cpu")


def backend_of(ran_on: torch.Tensor) -> str | None:
    if ran_on.is_cuda:
        return _gpu_backends.get(ran_on.untyped_storage())
    return bytes(ran_on.tolist()).decode().rstrip()


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def may_build(call: Call) -> bool:
    return (call.mask_text is not None or len(call.mask_tables) > 0) and not call.q.is_cuda


def forward(
    call: Call, return_lse: bool, out_type: str | None = None
) -> tuple[Saved, torch.Tensor | None]:
    problem = describe(call, TORCH)
    q, sum_type = call.q, problem.sum_type
    out, out_view = TORCH.allocate(q, problem.out_shape, out_type or problem.query_type)
    statistics, statistics_view = TORCH.allocate(q, problem.statistics_shape, sum_type)
    lse, lse_view = TORCH.allocate(q, problem.lse_shape, sum_type) if return_lse else (None, None)
    backend = problem.forward(
        out_view, lse_view, statistics_view, call.backend, scoped_backend.get(), _threads.current()
    )
    ran_on = encode_backend(backend, q)
    if may_build(call) and (blocks := problem.block_mask) is not None:
        _built[ran_on.untyped_storage()] = blocks
    return Saved(out, statistics, ran_on), lse


def _gradient_for(tensor: torch.Tensor, dtype: str | None) -> torch.Tensor:
    """Laid out as its tensor is, so that autograd need not copy it."""
    dtype = dtype or type_name(tensor.dtype)
    try:
        return torch.empty_like(tensor, dtype=getattr(torch, dtype))
    except (MemoryError, RuntimeError) as error:
        raise failed_allocation(tensor, tuple(tensor.shape), dtype, error) from error


def differentiate(
    call: Call,
    problem: _native.Problem,
    saved: Saved,
    grad_out: torch.Tensor,
    grad_lse: torch.Tensor | None,
    gradients: Mapping[str, torch.Tensor],
) -> None:
    """Overwrites `gradients`, which are named as the call's arrays are."""

    def lend(name: str) -> _native.Array | None:
        return TORCH.view(name, gradients[name]) if name in gradients else None

    problem.backward(
        TORCH.view("out", saved.out),
        TORCH.view("statistics", saved.statistics),
        TORCH.view("the gradient of out", grad_out),
        None if grad_lse is None else TORCH.view("the gradient of lse", grad_lse),
        lend("q"),
        lend("k"),
        lend("v"),
        [lend(name) for name, _ in call.named("bias")],
        lend("sinks"),
        [lend(name) for name, _ in call.named("score_tables")],
        backend_of(saved.ran_on) or problem.backward_backend(call.backend, scoped_backend.get()),
        _threads.current(),
        torch.are_deterministic_algorithms_enabled(),
    )


def backward(
    call: Call,
    saved: Saved,
    grad_out: torch.Tensor,
    grad_lse: torch.Tensor | None,
    wanted: Collection[str],
) -> list[torch.Tensor]:
    """The gradients of the arrays that `wanted` names, in that order."""
    blocks = _built.get(saved.ran_on.untyped_storage()) if may_build(call) else None
    problem = describe(call if blocks is None else call.without_mask(), TORCH, blocks=blocks)
    inputs = call.arrays()
    biases = [name for name, _ in call.named("bias")]
    types = dict(zip(biases, problem.bias_gradient_types, strict=True))
    gradients = {name: _gradient_for(inputs[name], types.get(name)) for name in wanted}
    differentiate(call, problem, saved, grad_out, grad_lse, gradients)
    return [gradient.to(inputs[name].dtype) for name, gradient in gradients.items()]
