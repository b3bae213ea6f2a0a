"""Decides about the keywords of a layer's call that have no counterpart in `rapt.attention`."""

from typing import Any

import torch

import rapt

# Models forward their own keywords to every layer. These are known to leave attention alone;
# any other is refused, as it may be the way in which a new model changes its scores.
_HARMLESS = frozenset(
    {
        # Already applied to the queries and keys, or to the mask.
        "cache_position",
        "position_ids",
        # The offsets of packed sequences imply them.
        "max_length_k",
        "max_length_q",
        "max_seqlen_k",
        "max_seqlen_q",
        # Continuous batching: where the cache keeps the keys, and which logits are sampled.
        "logits_indices",
        "logits_processor_args",
        "read_index",
        "write_index",
        # Inputs of other parts of the model, and of the loss.
        "encoder_attention_mask",
        "encoder_hidden_states",
        "labels",
        "logits_to_keep",
        "num_items_in_batch",
        "seq_idx",
        "shift_labels",
        "token_type_ids",
        # What the model keeps and returns.
        "output_hidden_states",
        "output_router_logits",
        "return_dict",
        "use_cache",
        # Rapt always is.
        "deterministic",
    }
)


def refuse_unhandled(module: torch.nn.Module, keywords: dict[str, Any]) -> None:
    """Raise if any of `keywords` asks for something that the adapter would not do."""
    for name, value in keywords.items():
        if name in _HARMLESS or value is None:
            continue
        raise rapt.UnsupportedError(
            f"{type(module).__name__} passed {name} to its attention, but Rapt does not apply it, "
            f"and ignoring it could change the result. Leave {name} out, or use "
            'attn_implementation="eager".'
        )
