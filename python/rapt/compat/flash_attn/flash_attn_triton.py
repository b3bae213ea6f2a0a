"""The functions that flash-attn writes in Triton, which models use for their bias."""

from torch import Tensor

from rapt.compat._count import served
from rapt.compat._tensors import attend, check_axes

__all__ = ["flash_attn_func", "flash_attn_kvpacked_func", "flash_attn_qkvpacked_func"]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    causal: bool = False,
    softmax_scale: float | None = None,
) -> Tensor:
    """Attention over (B, L, H, D). `bias` broadcasts to (B, H, Lq, Lk); `causal` keeps j <= i."""
    options = {"bias": bias, "causal": causal, "q_start": 0, "scale": softmax_scale or None}
    out: Tensor = attend({"q": q, "k": k, "v": v, **options})
    served("flash_attn")
    return out


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    bias: Tensor | None = None,
    causal: bool = False,
    softmax_scale: float | None = None,
) -> Tensor:
    check_axes("kv", kv, "batch", "tokens", 2, "heads", "channels")
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, bias, causal, softmax_scale)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    bias: Tensor | None = None,
    causal: bool = False,
    softmax_scale: float | None = None,
) -> Tensor:
    check_axes("qkv", qkv, "batch", "tokens", 3, "heads", "channels")
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, bias, causal, softmax_scale)
