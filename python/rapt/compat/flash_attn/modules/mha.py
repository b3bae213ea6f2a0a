"""Multi-head attention with its projections. The members have the names of flash-attn's."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rapt._errors import ArgumentError

# Models import the attention functions from this module too.
from rapt.compat.flash_attn.flash_attn_interface import (  # noqa: F401
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from rapt.compat.flash_attn.layers.rotary import RotaryEmbedding
from rapt.compat.flash_attn.modules._inner import (
    CrossAttention,
    FlashCrossAttention,
    FlashSelfAttention,
    SelfAttention,
)
from rapt.compat.flash_attn.utils.generation import InferenceParams

__all__ = [
    "MHA",
    "CrossAttention",
    "FlashCrossAttention",
    "FlashSelfAttention",
    "LinearResidual",
    "SelfAttention",
    "get_alibi_slopes",
]


def get_alibi_slopes(nheads: int) -> list[float]:
    """A geometric series down to 2⁻⁸. Heads past a power of two take its steps' midpoints."""
    whole = 1 << (nheads.bit_length() - 1)
    steps = [*range(1, whole + 1), *(extra + 0.5 for extra in range(nheads - whole))]
    return [2.0 ** (-8 * step / whole) for step in steps]


class LinearResidual(nn.Linear):
    """A linear layer that hands back its input too."""

    def forward(self, input: Tensor) -> Any:
        return super().forward(input), input


class MHA(nn.Module):
    """Self-attention over `Wqkv`, or cross-attention over `Wq` and `Wkv`, and then `out_proj`.

    Attention is fused either way, but `use_flash_attn` decides what it takes: `cu_seqlens`, ALiBi
    and a window, or else `key_padding_mask`. `dwconv` adds a causal convolution of each channel
    over three tokens, after the projections. `fused_bias_fc` has no effect.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        num_heads_kv: int | None = None,
        cross_attn: bool = False,
        qkv_proj_bias: bool = True,
        out_proj_bias: bool = True,
        dropout: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        layer_idx: int | None = None,
        dwconv: bool = False,
        rotary_emb_dim: int = 0,
        rotary_emb_base: float = 10000.0,
        rotary_emb_scale_base: float | None = None,
        rotary_emb_interleaved: bool = False,
        use_alibi: bool = False,
        window_size: tuple[int, int] = (-1, -1),
        fused_bias_fc: bool = False,
        use_flash_attn: bool = False,
        return_residual: bool = False,
        checkpointing: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.embed_dim, self.num_heads = embed_dim, num_heads
        self.num_heads_kv = num_heads if num_heads_kv is None else num_heads_kv
        self.head_dim = embed_dim // num_heads
        self.cross_attn, self.causal, self.dwconv = cross_attn, causal, dwconv
        self.layer_idx, self.rotary_emb_dim = layer_idx, rotary_emb_dim
        self.use_flash_attn, self.checkpointing = use_flash_attn, checkpointing
        self.return_residual = return_residual
        if embed_dim % num_heads or num_heads % self.num_heads_kv:
            raise ArgumentError(
                f"embed_dim, num_heads and num_heads_kv are {embed_dim}, {num_heads} and "
                f"{self.num_heads_kv}; expected each to be a multiple of the next"
            )
        if cross_attn:
            _refuse("cross_attn", rotary_emb_dim=rotary_emb_dim > 0)
        if not use_flash_attn:
            has_window = tuple(window_size) != (-1, -1)
            _refuse("use_flash_attn=False", use_alibi=use_alibi, window_size=has_window)

        def projection(channels: int, bias: bool = qkv_proj_bias) -> nn.Module:
            return nn.Linear(embed_dim, channels, bias, device, dtype)

        def convolution(size: int) -> nn.Module:
            return nn.Conv1d(size, size, 3, padding=2, groups=size, device=device, dtype=dtype)

        # An optimizer's state, and a seeded initialisation, depend on the order of these modules.
        if rotary_emb_dim > 0:
            self.rotary_emb = RotaryEmbedding(
                rotary_emb_dim, rotary_emb_base, rotary_emb_interleaved, rotary_emb_scale_base,
                device,
            )  # fmt: skip
        kv_dim = 2 * self.num_heads_kv * self.head_dim
        if cross_attn:
            self.Wq, self.Wkv = projection(embed_dim), projection(kv_dim)
        else:
            self.Wqkv = projection(embed_dim + kv_dim)
        if dwconv and self._stacks_qkv():
            self.dwconv_qkv = convolution(embed_dim + kv_dim)
        elif dwconv:
            self.dwconv_q, self.dwconv_kv = convolution(embed_dim), convolution(kv_dim)
        inner: dict[str, Any] = {}
        if use_flash_attn:
            slopes = torch.tensor(get_alibi_slopes(num_heads), device=device) if use_alibi else None
            inner = {"alibi_slopes": slopes, "window_size": window_size}
        self.inner_attn = (FlashSelfAttention if use_flash_attn else SelfAttention)(
            causal, softmax_scale, dropout, **inner
        )
        self.inner_cross_attn = (FlashCrossAttention if use_flash_attn else CrossAttention)(
            causal, softmax_scale, dropout, **inner
        )
        self.out_proj = nn.Linear(embed_dim, embed_dim, out_proj_bias, device, dtype)

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None
    ) -> Tensor:
        shape = batch_size, max_seqlen, 2, self.num_heads_kv, self.head_dim
        weight = self.out_proj.weight
        return torch.empty(shape, dtype=dtype or weight.dtype, device=weight.device)

    def forward(
        self,
        x: Tensor,
        x_kv: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        max_seqlen: int | None = None,
        mixer_subset: Any = None,
        inference_params: InferenceParams | None = None,
        **kwargs: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The output or, with `return_residual`, the output and `x`.

        Args:
            x: (B, L, embed_dim), or (tokens, embed_dim) with `cu_seqlens`.
            x_kv: What cross-attention makes its keys and values of; by default `x`.
            key_padding_mask: (B, Lk), true at the keys to keep.
            cu_seqlens: B + 1 offsets.
            max_seqlen: Has no effect.
            mixer_subset: Indexes the tokens of `x` that cross-attention makes queries of.
            inference_params: The keys and values go into its cache, and attention is over that.
            kwargs: For the inner attention, such as `causal` or `cu_seqlens_k`.
        """
        self._check(x_kv, key_padding_mask, cu_seqlens, mixer_subset, inference_params)
        inputs = self._project(x, x_kv, mixer_subset)
        if self.rotary_emb_dim > 0:
            inputs = self._rotate(inputs, inference_params)
        is_stacked = len(inputs) == 1
        if inference_params is not None:
            q, kv = (inputs[0][:, :, 0], inputs[0][:, :, 1:]) if is_stacked else inputs
            heads = self._update_kvcache_attention(q, kv, inference_params)
        else:
            if not self.use_flash_attn:
                kwargs["key_padding_mask"] = key_padding_mask
            elif cu_seqlens is not None:
                kwargs.update({"cu_seqlens": cu_seqlens, "max_seqlen": max_seqlen})
                if not is_stacked and x_kv is None:
                    kwargs.setdefault("cu_seqlens_k", cu_seqlens)
            inner = self.inner_attn if is_stacked else self.inner_cross_attn
            if self.checkpointing:
                heads = checkpoint(inner, *inputs, use_reentrant=False, **kwargs)
            else:
                heads = inner(*inputs, **kwargs)
        out: Tensor = self.out_proj(heads.flatten(-2))
        return (out, x) if self.return_residual else out

    def _stacks_qkv(self) -> bool:
        return not self.cross_attn and self.num_heads_kv == self.num_heads

    def _check(
        self, x_kv: object, mask: object, offsets: object, subset: object, cache: object
    ) -> None:
        is_masked, is_packed = mask is not None, offsets is not None
        if not self.cross_attn:
            _refuse("cross_attn=False", x_kv=x_kv is not None, mixer_subset=subset is not None)
        if self.use_flash_attn:
            _refuse("use_flash_attn=True", key_padding_mask=is_masked)
        else:
            _refuse("use_flash_attn=False", cu_seqlens=is_packed)
        if is_packed:
            _refuse("cu_seqlens", dwconv=self.dwconv, rotary_emb_dim=self.rotary_emb_dim > 0)
        if cache is not None:
            _refuse(
                "inference_params", key_padding_mask=is_masked, cu_seqlens=is_packed,
                dwconv=self.dwconv,
            )  # fmt: skip

    def _project(self, x: Tensor, x_kv: Tensor | None, subset: Any) -> tuple[Tensor, ...]:
        """qkv, as (..., 3, H, D); or q, as (..., H, D), and kv, as (..., 2, Hk, D)."""
        if self._stacks_qkv():
            qkv = _convolve(self.dwconv_qkv, self.Wqkv(x)) if self.dwconv else self.Wqkv(x)
            return (qkv.unflatten(-1, (3, -1, self.head_dim)),)
        if self.cross_attn:
            q = self.Wq(x if subset is None else x[:, subset])
            kv = self.Wkv(x if x_kv is None else x_kv)
        else:
            qkv = self.Wqkv(x)
            q, kv = qkv[..., : self.embed_dim], qkv[..., self.embed_dim :]
        if self.dwconv:
            q, kv = _convolve(self.dwconv_q, q), _convolve(self.dwconv_kv, kv)
        return q.unflatten(-1, (-1, self.head_dim)), kv.unflatten(-1, (2, -1, self.head_dim))

    def _rotate(
        self, inputs: tuple[Tensor, ...], params: InferenceParams | None
    ) -> tuple[Tensor, ...]:
        offset = 0 if params is None else _filled(params, inputs[0].shape[0])
        length = None if params is None else params.max_seqlen
        rotated = self.rotary_emb(*inputs, seqlen_offset=offset, max_seqlen=length)
        return (rotated,) if len(inputs) == 1 else tuple(rotated)

    def _update_kvcache_attention(self, q: Tensor, kv: Tensor, params: InferenceParams) -> Any:
        if self.layer_idx is None:
            raise ArgumentError("layer_idx is None; expected this layer's key in inference_params")
        caches = params.key_value_memory_dict
        if self.layer_idx not in caches:
            caches[self.layer_idx] = kv.new_empty(
                params.max_batch_size, params.max_seqlen, *kv.shape[2:]
            )
        cache = caches[self.layer_idx][params.batch_size_offset :][: kv.shape[0]]
        start, end = params.seqlen_offset, params.seqlen_offset + kv.shape[1]
        inner = self.inner_cross_attn
        if start > 0 and (self.use_flash_attn or params.lengths_per_sample is not None):
            return flash_attn_with_kvcache(
                q, cache[:, :, 0], cache[:, :, 1], kv[:, :, 0], kv[:, :, 1],
                cache_seqlens=_filled(params, kv.shape[0]), softmax_scale=inner.softmax_scale,
                causal=inner.causal, window_size=getattr(inner, "window_size", (-1, -1)),
                alibi_slopes=getattr(inner, "alibi_slopes", None),
            )  # fmt: skip
        if cache.shape[0] < kv.shape[0] or cache.shape[1] < end:
            raise ArgumentError(
                f"inference_params has room for {cache.shape[0]} sequences of {cache.shape[1]} "
                f"tokens; expected {kv.shape[0]} of {end}"
            )
        cache[:, start:end] = kv
        return inner(q, cache[:, :end])


def _filled(params: InferenceParams, batch: int) -> int | Tensor:
    """How many tokens the batch's sequences have in the cache."""
    if params.lengths_per_sample is None:
        return params.seqlen_offset
    return params.lengths_per_sample[params.batch_size_offset :][:batch]


def _convolve(convolution: nn.Module, x: Tensor) -> Tensor:
    # The convolution pads both ends. Its last two outputs lie past the sequence.
    channels_first: Tensor = convolution(x.mT)
    return channels_first[..., :-2].mT.contiguous()


def _refuse(setting: str, **given: bool) -> None:
    for name, is_given in given.items():
        if is_given:
            raise ArgumentError(f"{name} is given with {setting}; expected only one of them")
