"""Continuous batching: one packed batch for each step, over Transformers' own paged cache."""

import functools
from typing import Any

import torch
from transformers.generation.continuous_batching import ContinuousBatchingManager

import rapt
from rapt.transformers._names import NAMES


@functools.cache  # Wraps once, however often it is called.
def admit_to_continuous_batching() -> None:
    """Keep a model on Rapt: the manager refuses or replaces a name that it does not know."""
    switch = ContinuousBatchingManager.switch_to_cb_friendly_attn

    @functools.wraps(switch)
    def keep_rapt(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation not in NAMES:
            switch(manager, model, *args, **kwargs)

    ContinuousBatchingManager.switch_to_cb_friendly_attn = keep_rapt  # type: ignore[assignment]


def prepare(
    module: Any, key: torch.Tensor, value: torch.Tensor, keywords: dict[str, Any]
) -> tuple[torch.Tensor, torch.Tensor, tuple[Any, Any]]:
    """A layer's keys, values and offsets. Its window is put into `keywords`."""
    if keywords.get("block_table") is not None:
        raise rapt.UnsupportedError(
            f"{type(module).__name__} passed block_table to its attention, but Rapt takes the keys "
            "that Transformers copies out of its pages. Set max_blocks_per_request=0."
        )
    window = keywords["sliding_window"] = keywords.get("sliding_window") or _layer_window(module)
    k_offsets = keywords.get("cu_seq_lens_k")
    if isinstance(k_offsets, dict):
        k_offsets = k_offsets["sliding_attention" if window else "full_attention"]
    if "cache" in keywords:
        key, value = _update_cache(module, key, value, keywords)
    return key, value, (keywords.get("cu_seq_lens_q"), k_offsets)


def _layer_window(module: Any) -> int | None:
    """The window by which the manager sizes this layer's cache. Not every layer passes it on."""
    window: int | None = getattr(module.config, "sliding_window", None)
    kinds = getattr(module.config, "layer_types", None)
    return window if kinds is None or kinds[module.layer_idx] == "sliding_attention" else None


def _update_cache(
    module: Any, key: torch.Tensor, value: torch.Tensor, keywords: dict[str, Any]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Store the new tokens and fetch all of them, where the layer has not, as in release 5.17."""
    keys, values = keywords["cache"].update(
        key, value, module.layer_idx, keywords["read_index"], keywords["write_index"]
    )
    return keys.transpose(0, 1)[None], values.transpose(0, 1)[None]
