"""The modules of flash-attn 1.x."""

from typing import cast

import torch
from torch import Tensor, nn

from rapt._errors import ArgumentError, UnsupportedError
from rapt.compat._count import served
from rapt.compat._tensors import attend, check_axes
from rapt.compat.flash_attn.flash_attn_interface import flash_attn_unpadded_qkvpacked_func

__all__ = ["FlashAttention", "FlashMHA"]


class FlashAttention(nn.Module):
    """Self-attention without parameters. Early releases took a `device` and a `dtype`."""

    def __init__(
        self,
        softmax_scale: float | None = None,
        attention_dropout: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.softmax_scale, self.dropout_p = softmax_scale, attention_dropout

    def forward(
        self,
        qkv: Tensor,
        key_padding_mask: Tensor | None = None,
        causal: bool = False,
        cu_seqlens: Tensor | None = None,
        max_s: int | None = None,
        need_weights: bool = False,
    ) -> tuple[Tensor, None]:
        """The output, and None in place of the weights.

        `qkv` is (B, L, 3, H, D), and the tokens at which the mask is false get zeros. With
        `cu_seqlens` it is (tokens, 3, H, D), and the mask is not read.
        """
        if need_weights:
            raise UnsupportedError("need_weights is True, but flash-attn returns no weights")
        dropout = self.dropout_p if self.training else 0.0
        if cu_seqlens is not None:
            packed = flash_attn_unpadded_qkvpacked_func(
                qkv, cu_seqlens, max_s or 0, dropout, self.softmax_scale, causal
            )
            return cast(Tensor, packed), None
        check_axes("qkv", qkv, "batch", "tokens", 3, "heads", "channels")
        q, k, v = qkv.unbind(2)
        call = {"k": k, "v": v, "scale": self.softmax_scale, "causal": causal, "dropout": dropout}
        if key_padding_mask is None:
            out = attend({"q": q, **call})
        else:
            # Masking, unlike unpadding, need not read the mask on the host.
            check_axes("key_padding_mask", key_padding_mask, *qkv.shape[:2])
            kept = key_padding_mask != 0
            padding = ~kept[:, :, None, None]
            out = attend({"q": q.masked_fill(padding, 0), "key_mask": kept, **call})
            out = out.masked_fill(padding, 0)
        served("flash_attn")
        return out, None


class FlashMHA(nn.Module):
    """`FlashAttention` between the projections `Wqkv` and `out_proj`."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        bias: bool = True,
        batch_first: bool = True,
        attention_dropout: float = 0.0,
        causal: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not batch_first:
            raise UnsupportedError("batch_first is False; expected True, as flash-attn does")
        if embed_dim % num_heads:
            raise ArgumentError(
                f"embed_dim is {embed_dim}; expected a multiple of num_heads, {num_heads}"
            )
        self.embed_dim, self.num_heads, self.causal = embed_dim, num_heads, causal
        self.head_dim = embed_dim // num_heads
        self.Wqkv = nn.Linear(embed_dim, 3 * embed_dim, bias, device, dtype)
        self.inner_attn = FlashAttention(attention_dropout=attention_dropout)
        self.out_proj = nn.Linear(embed_dim, embed_dim, bias, device, dtype)

    def forward(
        self, x: Tensor, key_padding_mask: Tensor | None = None, need_weights: bool = False
    ) -> tuple[Tensor, None]:
        qkv = self.Wqkv(x).unflatten(-1, (3, self.num_heads, self.head_dim))
        heads, _ = self.inner_attn(qkv, key_padding_mask, self.causal, need_weights=need_weights)
        return self.out_proj(heads.flatten(-2)), None
