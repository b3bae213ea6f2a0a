"""The forms of `attn_mask`."""

from typing import Any

import torch
from torch import Tensor

from rapt._arrays.torch import inputs, internals, library
from rapt._errors import ArgumentError, ArgumentTypeError
from rapt.compat._tensors import check_tensor


def is_causal_bias(mask: object) -> bool:
    """Whether `mask` is a `CausalBias`, a tensor whose data mean nothing.

    It is told by its attributes, as importing the class would import all of Dynamo.
    """
    return isinstance(mask, Tensor) and hasattr(mask, "seq_len_kv") and hasattr(mask, "variant")


def causal_bias_start(bias: Any, queries: int, keys: int) -> int:
    """The position of the first query under a `CausalBias`."""
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        return 0
    if bias.seq_len_kv != keys or (bias.seq_len_q != queries and bias.seq_len_q != 1):
        raise ArgumentError(
            f"attn_mask is a CausalBias for {bias.seq_len_q} queries and {bias.seq_len_kv} keys; "
            f"expected one for {queries} and {keys}"
        )
    start: int = bias.seq_len_kv - bias.seq_len_q
    return start


def for_backward(mask: Tensor, *qkv: Tensor) -> Tensor:
    """PyTorch keeps its own conversion of a bool mask, so a program may change the original."""
    if not (torch.is_grad_enabled() and isinstance(mask, Tensor) and mask.dtype == torch.bool):
        return mask
    # Under vmap a tensor does not show that it requires a gradient.
    is_hidden = not torch.compiler.is_dynamo_compiling() and internals.is_transforming()
    if not (is_hidden or any(tensor.requires_grad for tensor in qkv)):
        return mask
    # The operator's copy is one that a compiler cannot leave out.
    return (
        inputs.frozen("attn_mask", mask) if internals.is_intercepted() else library.snapshot(mask)
    )


def check_mask(mask: Tensor, scores: tuple[int, ...]) -> None:
    check_tensor("attn_mask", mask)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise ArgumentTypeError(f"attn_mask is {mask.dtype}; expected bool or a float type")
    missing = len(scores) - mask.dim()
    if missing < 0 or any(
        size != 1 and size != scores[missing + axis] for axis, size in enumerate(mask.shape)
    ):
        raise ArgumentError(
            f"attn_mask has shape {tuple(mask.shape)}; expected one that broadcasts to "
            f"(..., queries, keys) = {scores}"
        )


def mask_option(mask: Tensor | None) -> dict[str, Tensor]:
    if mask is None:
        return {}
    return {"mask" if mask.dtype == torch.bool else "bias": mask}
