"""Lets a rerouted call do all that it could have done on PyTorch's math kernel.

PyTorch falls back on that kernel for dropout on a CPU, for three axes, for a learned mask and for
much else, so programs come to rely on it unawares. Its result is contiguous, can be differentiated
any number of times, and may be changed before the backward pass, as may its inputs.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn.attention import SDPBackend

from rapt._arrays.torch import internals, library
from rapt._torch.point import FALLBACK
from rapt.compat._reroute import unfused
from rapt.compat.sdpa import scaled_dot_product_attention
from rapt.compat.sdpa._dense import is_causal_bias


class Arguments(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Any
    dropout_p: float
    is_causal: bool
    scale: float | None
    enable_gqa: bool

    def attend(self) -> Tensor:
        return scaled_dot_product_attention(*self[:6], scale=self.scale, enable_gqa=self.enable_gqa)

    def dense_mask(self) -> Tensor | None:
        return None if self.mask is None or is_causal_bias(self.mask) else self.mask


def lay_out(out: Tensor, call: Arguments) -> Tensor:
    """Rapt's result, made contiguous if PyTorch would have chosen the math kernel."""
    return out.contiguous() if _would_run(call) else out


def attend(call: Arguments) -> Tensor:
    """For a call that needs gradients. It has the math kernel's freedoms where PyTorch's has."""
    if _is_in_graph(call.query):
        return lay_out(call.attend(), call)
    would_run = _would_run(call)
    if not (would_run or _is_choice_unknown(call)):
        return call.attend()
    mask = call.dense_mask()
    tensors = call[:3] if mask is None else (*call[:3], mask)
    call = Arguments._make((*map(_copy, tensors), *call[len(tensors) :]))
    token = FALLBACK.set(unfused.third_derivative)
    try:
        out = call.attend()
    finally:
        FALLBACK.reset(token)
    return out.clone(memory_format=torch.contiguous_format) if would_run else out.clone()


def _copy(tensor: Tensor) -> Tensor:
    """A snapshot leaves out a tensor's repeats, but each may have a derivative of its own."""
    is_constant = not (tensor.requires_grad or internals.is_intercepted())
    return library.snapshot(tensor) if is_constant else tensor.clone()


def _is_in_graph(query: Tensor) -> bool:
    """Whether a graph takes care of the derivatives, and of changes in place."""
    if type(query) is not Tensor and is_fake(query):
        return True
    return internals.is_intercepted() and (get_proxy_mode() is not None or is_fake(query))


def _is_choice_unknown(call: Arguments) -> bool:
    """Under a transform, only the plainest call on a CPU is sure to get a fused kernel."""
    if not internals.is_transforming() or any(x.is_nested for x in call[:3]):
        return False
    if not torch.backends.cuda.flash_sdp_enabled():  # type: ignore[no-untyped-call]
        return True  # That switch is the CPU's too.
    if not call.query.is_cpu or call.mask is not None:
        return True
    batch = call.query.shape[:-2]
    return len(batch) != 2 or any(x.shape[:-2] != batch or x.stride(-1) != 1 for x in call[:3])


def _would_run(call: Arguments) -> bool:
    if call.query.is_nested or call.key.is_nested or call.value.is_nested:
        return False
    if not torch.backends.cuda.math_sdp_enabled():  # type: ignore[no-untyped-call]
        return False
    query, mask = call.query, call.dense_mask()
    if internals.is_transforming() or _is_in_graph(query):
        # PyTorch cannot be asked about these tensors, so this is what its CPU kernel refuses.
        return query.is_cpu and (
            call.dropout_p > 0
            or query.shape[-1] != call.value.shape[-1]
            or (mask is not None and (mask.requires_grad or mask.dim() not in (2, 4)))
        )
    arguments = *call[:3], mask, call.dropout_p, call.is_causal
    choice = torch._fused_sdp_choice(*arguments, scale=call.scale, enable_gqa=call.enable_gqa)
    return choice == SDPBackend.MATH.value
