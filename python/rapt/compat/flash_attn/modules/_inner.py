"""The attention inside `MHA`, as modules without parameters. All four are fused."""

from typing import Any

from torch import Tensor, nn

from rapt.compat._count import served
from rapt.compat._tensors import attend, check_axes
from rapt.compat.flash_attn import flash_attn_interface as functions


class _Inner(nn.Module):
    def __init__(
        self,
        causal: bool = False,
        softmax_scale: float | None = None,
        attention_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.causal, self.softmax_scale = causal, softmax_scale
        self.drop = nn.Dropout(attention_dropout)


class _Plain(_Inner):
    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, causal: bool | None, **options: Any
    ) -> Tensor:
        options["causal"] = bool(self.causal if causal is None else causal)
        options["dropout"] = self.drop.p if self.training else 0.0
        options["scale"] = self.softmax_scale or None
        out: Tensor = attend({"q": q, "k": k, "v": v, **options})
        served("flash_attn")
        return out


class SelfAttention(_Plain):
    def forward(
        self, qkv: Tensor, causal: bool | None = None, key_padding_mask: Tensor | None = None
    ) -> Tensor:
        """`qkv` is (B, L, 3, H, D). The mask is (B, L), and true at the keys to keep."""
        check_axes("qkv", qkv, "batch", "tokens", 3, "heads", "channels")
        q, k, v = qkv.unbind(2)
        return self._attend(q, k, v, causal, key_mask=key_padding_mask)


class CrossAttention(_Plain):
    def forward(
        self,
        q: Tensor,
        kv: Tensor,
        causal: bool | None = None,
        key_padding_mask: Tensor | None = None,
    ) -> Tensor:
        """`kv` is (B, Lk, 2, Hk, D). With n keys kept, `causal` lets the last query see j < n."""
        check_axes("kv", kv, "batch", "tokens", 2, "heads", "channels")
        k, v = kv.unbind(2)
        q_start = None if key_padding_mask is None else key_padding_mask.sum(-1) - q.shape[1]
        return self._attend(q, k, v, causal, key_mask=key_padding_mask, q_start=q_start)


class _Flash(_Inner):
    alibi_slopes: Tensor | None

    def __init__(
        self,
        causal: bool = False,
        softmax_scale: float | None = None,
        attention_dropout: float = 0.0,
        window_size: tuple[int, int] = (-1, -1),
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
    ) -> None:
        super().__init__(causal, softmax_scale, attention_dropout)
        self.window_size, self.deterministic = window_size, deterministic
        self.register_buffer("alibi_slopes", alibi_slopes, persistent=False)

    def _options(self, causal: bool | None) -> dict[str, Any]:
        return {
            "dropout_p": self.drop.p if self.training else 0.0,
            "softmax_scale": self.softmax_scale,
            "causal": self.causal if causal is None else causal,
            "window_size": self.window_size,
            "alibi_slopes": self.alibi_slopes,
        }


class FlashSelfAttention(_Flash):
    def forward(
        self,
        qkv: Tensor,
        causal: bool | None = None,
        cu_seqlens: Tensor | None = None,
        max_seqlen: Any = None,
    ) -> Any:
        """`flash_attn_qkvpacked_func` or, with `cu_seqlens`, its varlen form."""
        options = self._options(causal)
        if cu_seqlens is None:
            return functions.flash_attn_qkvpacked_func(qkv, **options)
        return functions.flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, max_seqlen, **options)


class FlashCrossAttention(_Flash):
    # flash-attn has the slopes and the window in the other order here.
    def __init__(
        self,
        causal: bool = False,
        softmax_scale: float | None = None,
        attention_dropout: float = 0.0,
        alibi_slopes: Tensor | None = None,
        window_size: tuple[int, int] = (-1, -1),
        deterministic: bool = False,
    ) -> None:
        super().__init__(
            causal, softmax_scale, attention_dropout, window_size, alibi_slopes, deterministic
        )

    def forward(
        self,
        q: Tensor,
        kv: Tensor,
        causal: bool | None = None,
        cu_seqlens: Tensor | None = None,
        max_seqlen: Any = None,
        cu_seqlens_k: Any = None,
        max_seqlen_k: Any = None,
    ) -> Any:
        """`flash_attn_kvpacked_func` or, with `cu_seqlens` and `cu_seqlens_k`, its varlen form."""
        options = self._options(causal)
        if cu_seqlens is None:
            return functions.flash_attn_kvpacked_func(q, kv, **options)
        return functions.flash_attn_varlen_kvpacked_func(
            q, kv, cu_seqlens, cu_seqlens_k, max_seqlen, max_seqlen_k, **options
        )
