"""One layer of vLLM as calls of Rapt. No tensor is read on the host, and no cache is copied."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionImpl, AttentionType

import rapt
from rapt.vllm import _choice

# vLLM keeps these as bytes.
FLOAT8_CACHES = ("fp8", "fp8_e4m3")


@dataclass
class Batch:
    """One step's sequences. vLLM's own layers read and replace the fields, by these names."""

    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    slot_mapping: torch.Tensor
    # A tensor has one flag for each sequence.
    causal: bool | torch.Tensor


class RaptImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **unknown: Any,
    ) -> None:
        """A layer that shares another's cache is never asked to write, so its target is unused."""
        config = get_current_vllm_config()
        if given := [name for name, value in unknown.items() if value is not None]:
            raise _choice.refusal(config, f"the model's layers ask for {', '.join(given)}")
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads or num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.kv_cache_dtype = kv_cache_dtype
        self.has_cache = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self.may_be_causal = attn_type == AttentionType.DECODER
        # vLLM's window counts the query's own key, and has two sides unless `causal` hides one.
        self.window = None if sliding_window is None else (sliding_window - 1,) * 2
        # Some models read these two, and expect the names and values of vLLM's FLASH_ATTN.
        self.sliding_window = self.window or (-1, -1)
        self.logits_soft_cap = logits_soft_cap or 0
        # The weights are loaded into this tensor later.
        self.sinks = sinks
        self.alibi_slopes = None
        if alibi_slopes is not None:
            device = config.device_config.device
            self.alibi_slopes = torch.as_tensor(alibi_slopes, dtype=torch.float32, device=device)

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        # Memory is profiled before the cache exists.
        if not self.has_cache or kv_cache.numel() == 0:
            return
        if len(key) != len(slot_mapping):
            # Either may be padded to the size of a CUDA graph.
            tokens = min(len(key), len(slot_mapping))
            key, value, slot_mapping = key[:tokens], value[:tokens], slot_mapping[:tokens]
        k_cache, v_cache = self._halves(kv_cache)
        rapt.write_cache(k_cache, v_cache, key, value, slot_mapping, **self._scales(layer))

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Batch | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Tokens of padding belong to no sequence, so they get zeros."""
        if output_scale is not None or output_block_scale is not None:
            raise rapt.UnsupportedError("output_scale is given, but Rapt cannot quantize a result")
        batch = attn_metadata
        if batch is None:
            # A warm-up has no sequences.
            return output.zero_()
        options: dict[str, Any] = {
            "scale": self.scale,
            "window": self.window,
            "softcap": self.logits_soft_cap or None,
            "alibi": self.alibi_slopes,
            "sinks": self.sinks,
            "out": output,
        }
        if self.may_be_causal:
            options.update(_causality(batch.causal))
        offsets = batch.query_start_loc
        if self.has_cache:
            options.update(self._scales(layer), page_table=batch.block_table, cu_seqlens_q=offsets)
            k_cache, v_cache = self._halves(kv_cache)
            rapt.attention_cached(query, k_cache, v_cache, batch.seq_lens, **options)
        else:
            rapt.attention_packed(query, key, value, offsets, offsets, **options)
        return output

    def _halves(self, kv_cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """vLLM's cache is (blocks, Hk, slots, D + Dv), with the strides of its chosen layout."""
        if self.kv_cache_dtype in FLOAT8_CACHES:
            kv_cache = kv_cache.view(torch.float8_e4m3fn)
        k_cache, v_cache = kv_cache.transpose(1, 2).tensor_split((self.head_size,), dim=-1)
        return k_cache, v_cache

    def _scales(self, layer: Any) -> dict[str, Any]:
        """A checkpoint has one scale for a layer's keys, or one for each head."""
        if self.kv_cache_dtype not in FLOAT8_CACHES:
            return {}
        heads = self.num_kv_heads
        return {"k_scale": layer._k_scale.expand(heads), "v_scale": layer._v_scale.expand(heads)}


def _causality(causal: bool | torch.Tensor) -> dict[str, Any]:
    if isinstance(causal, torch.Tensor):
        return {"mask": lambda b, h, p, j: (j <= p) | (causal[b] == 0)}
    return {"causal": causal}
