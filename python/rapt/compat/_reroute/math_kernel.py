"""Lets a rerouted call do all that it could have done on PyTorch's math kernel.

PyTorch falls back on that kernel for dropout on a CPU, for three axes, for a learned mask and for
much else, so programs come to rely on it unawares. Its result is contiguous, can be differentiated
twice, and may be changed before the backward pass, as may its inputs.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn.attention import SDPBackend

from rapt._arrays.torch import internals, library
from rapt.compat import _count
from rapt.compat.sdpa import scaled_dot_product_attention
from rapt.compat.sdpa._dense import is_causal_bias

_KEYS_AT_ONCE = 512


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
    if _is_symbolic(call.query):
        return lay_out(call.attend(), call)
    if not _would_run(call):
        return call.attend()
    mask = call.dense_mask()
    tensors = call[:3] if mask is None else (*call[:3], mask)
    # A snapshot leaves out a tensor's repeats, but each of them may need a gradient of its own.
    copies = [x.clone() if x.requires_grad else library.snapshot(x) for x in tensors]
    call = Arguments._make((*copies, *call[len(copies) :]))
    generator = _generator_state(call.query.device) if call.dropout_p else None
    result: Tensor = _Free.apply(call, generator, call.attend(), *copies)
    return result


def _is_symbolic(query: Tensor) -> bool:
    """Whether a graph or a transform takes care of the derivatives, and of changes in place."""
    if type(query) is not Tensor and is_fake(query):
        return True
    return internals.is_intercepted() and (
        internals.is_transforming() or get_proxy_mode() is not None or is_fake(query)
    )


def _would_run(call: Arguments) -> bool:
    if call.query.is_nested or call.key.is_nested or call.value.is_nested:
        return False
    if not torch.backends.cuda.math_sdp_enabled():  # type: ignore[no-untyped-call]
        return False
    query, mask = call.query, call.dense_mask()
    if _is_symbolic(query):
        # PyTorch cannot be asked about these tensors, so this is what its CPU kernel refuses.
        return query.is_cpu and (
            call.dropout_p > 0
            or query.shape[-1] != call.value.shape[-1]
            or (mask is not None and (mask.requires_grad or mask.dim() not in (2, 4)))
        )
    arguments = *call[:3], mask, call.dropout_p, call.is_causal
    choice = torch._fused_sdp_choice(*arguments, scale=call.scale, enable_gqa=call.enable_gqa)
    return choice == SDPBackend.MATH.value


def _generator_state(device: torch.device) -> Tensor | None:
    if device.type != "cuda":
        return torch.get_rng_state()
    return None if torch.cuda.is_current_stream_capturing() else torch.cuda.get_rng_state(device)


class _Free(torch.autograd.Function):
    """Passes a gradient on to Rapt, unless its graph is wanted: then the math kernel makes that."""

    @staticmethod
    def forward(ctx: Any, call: Arguments, generator: Any, out: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.others, ctx.generator = call[len(tensors) :], generator
        ctx.is_replayable = generator is not None or not call.dropout_p
        return out.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        flags = ctx.needs_input_grad[3:]
        if not (torch.is_grad_enabled() and ctx.is_replayable):
            return None, None, grad_out, *[None] * len(flags)
        tensors = ctx.saved_tensors
        out = _by_math(Arguments(*tensors, *ctx.others), grad_out.dtype, ctx.generator)
        wanted = [tensor for tensor, flag in zip(tensors, flags, strict=True) if flag]
        found = iter(torch.autograd.grad(out, wanted, grad_out, None, True, allow_unused=True))
        _count.left("sdpa", "a backward pass that may be differentiated")
        return None, None, None, *[next(found) if flag else None for flag in flags]


def _by_math(call: Arguments, dtype: torch.dtype, generator: Tensor | None) -> Tensor:
    q, k, v = (tensor.to(dtype) for tensor in call[:3])
    bias = call.mask._materialize(q.device) if is_causal_bias(call.mask) else call.mask
    if call.is_causal:
        # The kernel itself refuses a mask together with `is_causal`.
        past = q.new_ones((q.shape[-2], k.shape[-2]), dtype=torch.bool).tril()
        bias = past if bias is None else bias.where(past, _hidden(bias))
    if bias is not None and bias.dtype == torch.bool:
        bias = torch.where(bias, q.new_zeros(()), -torch.inf)
    out, weights = torch._scaled_dot_product_attention_math(
        q, k, v, bias, scale=call.scale, enable_gqa=call.enable_gqa
    )
    if generator is None or weights.numel() == 0:
        return out
    if call.enable_gqa and v.dim() > 2:
        v = v.repeat_interleave(weights.shape[-3] // v.shape[-3], -3)
    gain = 1 / (1 - call.dropout_p) if call.dropout_p < 1 else 0.0
    return (weights * _kept(call, generator) * gain) @ v


def _hidden(mask: Tensor) -> bool | float:
    return False if mask.dtype == torch.bool else -torch.inf


def _kept(call: Arguments, generator: Tensor) -> Tensor:
    """Which weights Rapt's dropout kept, found by attending evenly to the rows of an identity."""
    q, k = (x.new_zeros((*x.shape[:-1], 1), dtype=torch.float32) for x in call[:2])
    mask = call.mask if is_causal_bias(call.mask) else None  # It sets the queries' positions.
    gpus = [q.device] if q.is_cuda else []
    parts = []
    identity = torch.eye(k.shape[-2], dtype=q.dtype, device=q.device)
    for columns in torch.split(identity, _KEYS_AT_ONCE, 1):
        v = columns.expand(*call.value.shape[:-2], -1, -1)
        with torch.random.fork_rng(gpus):
            if gpus:
                torch.cuda.set_rng_state(generator, q.device)
            else:
                torch.set_rng_state(generator)
            parts.append(call._replace(query=q, key=k, value=v, mask=mask).attend() != 0)
    return torch.cat(parts, -1)
