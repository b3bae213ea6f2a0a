"""The function beneath flash-attn's rotary embeddings, which some models call themselves."""

import torch
from torch import Tensor

from rapt._arrays.torch import internals
from rapt.compat.flash_attn.layers.rotary import apply_rotary_emb

__all__ = ["apply_rotary"]


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | Tensor | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """`apply_rotary_emb`, which `conjugate` turns the other way. It is differentiable too."""
    # Callers overwrite views inside their own autograd functions. Autograd would refuse those
    # views if it saw the write, and it does not see the write of flash-attn's kernel.
    is_unseen = inplace and not (
        torch.is_grad_enabled() or torch.compiler.is_compiling() or internals.carries_tangents()
    )
    source, sin = x.data if is_unseen else x, -sin if conjugate else sin
    rotated = apply_rotary_emb(source, cos, sin, interleaved, inplace, seqlen_offsets, cu_seqlens)
    return x if is_unseen else rotated
