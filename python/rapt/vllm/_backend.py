"""What Rapt declares to vLLM, and what it keeps of each step's batch."""

from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.attention.backends.utils import PAD_SLOT_ID
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

import rapt
from rapt.vllm import _choice
from rapt.vllm._layer import FLOAT8_CACHES, Batch, RaptImpl

# Only a logger under "vllm" reaches vLLM's handlers.
_LOGGER = init_logger("vllm.rapt")
_HALF_CACHES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
_LARGEST_HEAD_SIZE = 1024
_OLDEST_GPU = (7, 5)


class RaptBackend(AttentionBackend):
    """vLLM's defaults decline the rest, such as MLA, sparse attention and context parallelism."""

    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", *_HALF_CACHES, *FLOAT8_CACHES]

    @staticmethod
    def get_name() -> str:
        return _choice.NAME

    @staticmethod
    def get_impl_cls() -> type[RaptImpl]:
        return RaptImpl

    @staticmethod
    def get_builder_cls() -> type["RaptBuilder"]:
        return RaptBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """Any strides will do. Those that keep a head's slots together are read fastest."""
        head_major = KVCacheLayout.LBHNC
        return (head_major, *(layout for layout in KVCacheLayout if layout is not head_major))

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in tuple(AttentionType)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= _LARGEST_HEAD_SIZE

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return cls.supports_head_size(head_size_v)

    @classmethod
    def supports_compute_capability(cls, capability: tuple[int, int] | None) -> bool:
        return capability is None or tuple(capability) >= _OLDEST_GPU

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str, *others: Any
    ) -> str | None:
        if dtype not in (torch.float32, _HALF_CACHES.get(kv_cache_dtype, dtype)):
            return f"a {kv_cache_dtype} cache needs a model of that type or of float32"
        return None


class RaptBuilder(AttentionMetadataBuilder):
    """Rapt takes vLLM's tables as they are, so a step needs no plan and no reordering."""

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        for layer in get_layers_from_vllm_config(vllm_config, Attention, layer_names).values():
            _check_layer(layer, vllm_config)
        q, v = (
            torch.empty(1, 1, 1, size, dtype=vllm_config.model_config.dtype, device=device)
            for size in (kv_cache_spec.head_size, kv_cache_spec.head_size_v)
        )
        try:
            choice = rapt.explain(q, q, v)
        except rapt.Error as error:
            raise _choice.refusal(vllm_config, str(error)) from error
        _LOGGER.info(
            "Rapt %s runs %d attention layers, chosen by %s. Its kernels are %s: %s",
            rapt.__version__,
            len(layer_names),
            _choice.setting(vllm_config),
            choice.backend,
            choice.reason,
        )

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Batch:
        common = common_attn_metadata
        _skip_repeats(common.slot_mapping)
        return Batch(
            query_start_loc=common.query_start_loc[: common.num_reqs + 1],
            seq_lens=common.seq_lens[: common.num_reqs],
            block_table=common.block_table_tensor[: common.num_reqs],
            slot_mapping=common.slot_mapping,
            causal=common.causal,
        )


def _check_layer(layer: Attention, config: VllmConfig) -> None:
    """Some layers tell vLLM's selector only part of their needs, and some never consult it."""
    if not RaptBackend.supports_kv_cache_dtype(layer.kv_cache_dtype):
        raise _choice.refusal(config, f"{layer.layer_name} has a {layer.kv_cache_dtype} cache")
    if layer.impl.may_be_causal and layer.use_mm_prefix and config.model_config.is_mm_prefix_lm:
        raise _choice.refusal(config, f"multimodal tokens see each other in {layer.layer_name}")


def _skip_repeats(slots: torch.Tensor) -> None:
    """Leaves each slot to the first token that names it, since Rapt refuses racing writes.

    On a GPU, vLLM sizes its cache by steps whose every token goes to block 0, and other warm-ups
    reuse blocks when there are too few. The change is in place because the layers take their
    slots from the runner's buffer, and a CUDA graph may hold its address.
    """
    ordered, tokens = slots.sort(stable=True)
    later = ordered[1:]
    slots.scatter_(0, tokens[1:], later.masked_fill(later == ordered[:-1], PAD_SLOT_ID))
