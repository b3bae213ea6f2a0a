"""Rotary position embeddings, in plain PyTorch.

A pair of channels (a, b) becomes (a cos - b sin, a sin + b cos). Tables of R / 2 columns rotate
the first R channels of a head. The pairs are (m, m + R / 2), or (2m, 2m + 1) if `interleaved`.
"""

import torch
from torch import Tensor

from rapt._errors import ArgumentError
from rapt.compat._tensors import check_axes
from rapt.compat.flash_attn.layers._rotation import (
    join_pairs,
    overwrite,
    rotate,
    rotate_by_position,
    split_pairs,
)

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """A quarter turn: each pair (a, b) becomes (-b, a)."""
    a, b = split_pairs(x, interleaved)
    return join_pairs(-b, a, interleaved)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """Rotates (B, L, H, D) by each token's own angles, (L, R / 2) or (B, L, R / 2).

    The result has the wider of the types of `x` and the tables.
    """
    return rotate(x.to(torch.promote_types(x.dtype, cos.dtype)), cos, sin, interleaved)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | Tensor | None = None,
) -> Tensor:
    """Rotates each token by the angles of its position: its index in its sequence, plus an offset.

    Args:
        x: (B, L, H, D), or (tokens, H, D) with `cu_seqlens`.
        cos: (positions, R / 2).
        sin: (positions, R / 2).
        interleaved: Pair neighbouring channels.
        inplace: Write the result over `x`.
        seqlen_offsets: An int, for which a position past the tables is an error; or a (B,) tensor,
            for which such a token stays as it is. With an int and `cu_seqlens` on a GPU, it is NaN.
        cu_seqlens: B + 1 offsets. Tokens that no sequence owns stay as they are.
        max_seqlen: Has no effect.
    """
    if cu_seqlens is None:
        check_axes("x", x, "batch", "tokens", "heads", "channels")
    else:
        check_axes("x", x, "tokens", "heads", "channels")
        check_axes("cu_seqlens", cu_seqlens, "sequences + 1")
    rotated = rotate_by_position(x, cos, sin, interleaved, seqlen_offsets, cu_seqlens)
    return overwrite(x, rotated) if inplace else rotated


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates q and k in place, k by its own tables if it has any.

    `qkv` is (B, L, 3, H, D), or (B, L, H + 2 Hk, D) with `num_heads_q` = H.
    """
    if qkv.ndim == 4 and num_heads_q is not None:
        kv_heads, odd = divmod(qkv.shape[2] - num_heads_q, 2)
        if odd or kv_heads < 0:
            raise ArgumentError(
                f"qkv has {qkv.shape[2]} heads; expected num_heads_q, {num_heads_q}, "
                "and then equally many for k and for v"
            )
        q, k, v = qkv.split_with_sizes([num_heads_q, kv_heads, kv_heads], 2)
    else:
        check_axes("qkv", qkv, "batch", "tokens", 3, "heads", "channels")
        q, k, v = qkv.unbind(2)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = rotate_by_position(q, cos, sin, interleaved, seqlen_offsets)
    k = rotate_by_position(k, cos_k, sin_k, interleaved, seqlen_offsets)
    return overwrite(qkv, torch.cat((q, k, v), 2).reshape(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Rotates the k of (B, L, 2, H, D) in place."""
    check_axes("kv", kv, "batch", "tokens", 2, "heads", "channels")
    k, v = kv.unbind(2)
    k = rotate_by_position(k, cos, sin, interleaved, seqlen_offsets)
    return overwrite(kv, torch.stack((k, v), 2))


class RotaryEmbedding(torch.nn.Module):
    """Makes the tables for `dim` channels, grows them as needed, and applies them in place.

    With `scale_base` it is xPos: queries shrink and keys grow with their position, so that scores
    decay with distance. Without `pos_idx_in_fp32`, which releases before 2.8 take, the angles are
    computed in the type that the module was cast to. The underscored members have flash-attn's
    names, as subclasses use them.
    """

    inv_freq: Tensor
    scale: Tensor | None
    pos_idx_in_fp32 = True

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
        *,
        pos_idx_in_fp32: bool = True,
    ) -> None:
        super().__init__()
        self.pos_idx_in_fp32 = pos_idx_in_fp32
        self.dim = dim
        self.base = float(base)
        self.interleaved = interleaved
        self.scale_base = scale_base
        scale = None if scale_base is None else self._compute_scale(device)
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", scale, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Tensor | None = None
        self._sin_cached: Tensor | None = None
        self._cos_k_cached: Tensor | None = None
        self._sin_k_cached: Tensor | None = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotates `qkv` as `apply_rotary_emb_qkv_` does or, given `kv`, a q of (B, L, H, D) and kv.

        `max_seqlen` asks for tables of at least that length, and saves reading a tensor of offsets.
        """
        length = qkv.shape[1] if kv is None else max(qkv.shape[1], kv.shape[1])
        if not isinstance(seqlen_offset, Tensor):
            length += seqlen_offset
        elif max_seqlen is None:
            length += int(seqlen_offset.max())
        self._update_cos_sin_cache(max(length, max_seqlen or 0), qkv.device, qkv.dtype)

        cos, sin = self._cos_cached, self._sin_cached
        assert cos is not None
        assert sin is not None
        cos_k = cos if self._cos_k_cached is None else self._cos_k_cached
        sin_k = sin if self._sin_k_cached is None else self._sin_k_cached
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, cos_k, sin_k, self.interleaved, seqlen_offset)

    def _pair_fractions(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return torch.pow(self.base, self._pair_fractions(device)).reciprocal()

    def _compute_scale(self, device: torch.device | str | None) -> Tensor:
        return (self._pair_fractions(device) + 0.4) / 1.4

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        if self._has_tables(seqlen, device, dtype):
            return
        # Casting the model to 16 bits rounds its buffers too, which would ruin far positions.
        is_rounded = self.pos_idx_in_fp32 and self.inv_freq.dtype != torch.float32
        inv_freq = self._compute_inv_freq(device) if is_rounded else self.inv_freq.to(device)
        position_type = torch.float32 if self.pos_idx_in_fp32 else inv_freq.dtype
        positions = torch.arange(seqlen, device=device, dtype=position_type)[:, None]
        angles = positions * inv_freq
        cos, sin = angles.cos(), angles.sin()
        if self.scale is not None and self.scale_base is not None:
            scale = self._compute_scale(device) if is_rounded else self.scale.to(device)
            decay = scale ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached = (cos / decay).to(dtype=dtype)
            self._sin_k_cached = (sin / decay).to(dtype=dtype)
            cos, sin = cos * decay, sin * decay
        self._cos_cached, self._sin_cached = cos.to(dtype=dtype), sin.to(dtype=dtype)
        self._seq_len_cached = seqlen

    def _has_tables(
        self, seqlen: int, device: torch.device | None, dtype: torch.dtype | None
    ) -> bool:
        table = self._cos_cached
        if table is None or seqlen > self._seq_len_cached:
            return False
        if table.device != device or table.dtype != dtype:
            return False
        # Autograd cannot save a table that was made in inference mode. Dynamo cannot ask.
        may_be_saved = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        return not (may_be_saved and table.is_inference())
