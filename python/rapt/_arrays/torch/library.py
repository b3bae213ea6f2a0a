"""Rapt's library of operators, and the two that any part may need."""

from typing import Any

import torch
from torch.autograd import forward_ad

from rapt._arrays.torch import internals
from rapt._errors import UnsupportedError

LIBRARY: Any = torch.library.Library("rapt", "DEF")  # type: ignore[no-untyped-call]
# Keeps an operator that reads tensors on the host out of the compiler's CUDA graphs, whose replays
# would not read them again. A PyTorch without the tag makes no such graph of host tensors at all.
READS_ON_HOST = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()


def distinct(strides: tuple[int, ...]) -> tuple[slice, ...]:
    """The index that leaves out a broadcast array's repeats."""
    return tuple(slice(0, 1) if stride == 0 else slice(None) for stride in strides)


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """A view in which each broadcast axis has size 1."""
    return tensor[distinct(tensor.stride())]


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    if 0 not in tensor.stride():
        return tensor.clone()
    return without_repeats(tensor).clone().expand(tensor.shape)


def define(
    name: str, signature: str, run: Any, fake: Any, batched: Any = None, tags: Any = ()
) -> Any:
    """A new operator. One kernel serves every device, so that a wrong one gets Rapt's own error."""
    LIBRARY.define(name + signature, tags=tags)
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"rapt::{name}", fake, lib=LIBRARY)
    if batched is not None:
        torch.library.register_vmap(f"rapt::{name}", batched, lib=LIBRARY)
    return getattr(torch.ops.rapt, name).default


# A copy that a compiler cannot see through, and so cannot leave out.
SNAPSHOT: Any = define(
    "snapshot",
    "(Tensor array) -> Tensor",
    snapshot,
    snapshot,
    lambda _info, axes, tensor: (SNAPSHOT(tensor), axes[0]),
)


def _unpacked(tensor: torch.Tensor) -> Any:
    # There is only one level. It is named, since a graph enters it without telling Python.
    return forward_ad.unpack_dual(tensor, level=0)  # type: ignore[no-untyped-call]


def primal_of(tensor: Any) -> Any:
    """A tensor without its forward-mode tangent. None stays None."""
    return _unpacked(tensor).primal if _has_tangent(tensor) else tensor


def _has_tangent(tensor: torch.Tensor | None) -> bool:
    if tensor is None or not tensor.is_floating_point() or tensor.is_inference():
        return False
    if tensor.layout is not torch.strided or tensor.is_nested:
        return False
    with internals.unrecorded():  # Unpacking makes a view.
        return _unpacked(tensor).tangent is not None


def has_derivative(tensor: torch.Tensor) -> bool:
    return (tensor.requires_grad and torch.is_grad_enabled()) or _has_tangent(tensor)


def may_be_differentiated(*tensors: torch.Tensor | None) -> bool:
    """Outside an operator a tensor may hide its tangent, so forward mode is taken to give one."""
    if internals.in_forward_mode():
        return True
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def zero_like(tensor: torch.Tensor, *_: Any) -> torch.Tensor:
    return tensor.new_zeros(())


def _refuse_derivative(value: torch.Tensor, name: str) -> Any:
    if has_derivative(value):
        raise UnsupportedError(
            f"{name} requires a gradient or has a tangent, which Rapt does not give it; "
            "expected a constant"
        )
    return internals.below_autograd(_CHECK_CONSTANT, value, name)


# A tensor shows what an outer transform wants of it only to an operator's autograd kernel.
_CHECK_CONSTANT: Any = define(
    "check_constant",
    "(Tensor value, str name) -> Tensor",
    zero_like,
    zero_like,
    lambda _info, _axes, *arguments: (_CHECK_CONSTANT(*arguments), None),
)
LIBRARY.impl("check_constant", _refuse_derivative, "Autograd")


def check_constant(name: str, value: torch.Tensor) -> None:
    """Refuses a derivative that would otherwise be zero unnoticed."""
    if value.is_floating_point() and (value.requires_grad or internals.is_intercepted()):
        _CHECK_CONSTANT(value, name)
