"""Sequences laid end to end, with `cu_seq_lens_q` and `cu_seq_lens_k` to say where each starts.

Continuous batching makes one such batch for each step, over Transformers' own paged cache.
"""

from typing import Any

import torch

import rapt
from rapt._arrays.torch import inputs
from rapt.transformers._pattern import Options, Pattern, Rule


def attend_packed(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    offsets: tuple[Any, Any],
    options: Options,
) -> torch.Tensor:
    """A call with no mask. The offsets count through the rows of the batch, one after another."""
    tokens = [states.transpose(1, 2).flatten(0, 1) for states in (query, key, value)]
    # Some models keep their offsets on the CPU.
    if query.is_cuda:
        move = inputs.mover_to(query)
        offsets = move("cu_seq_lens_q", offsets[0], True), move("cu_seq_lens_k", offsets[1], True)
    output = rapt.attention_packed(tokens[0], tokens[1], tokens[2], *offsets, **options)
    return output.view(query.shape[0], query.shape[2], *output.shape[1:])


def split_pattern(pattern: Pattern, q_offsets: Any, k_offsets: Any) -> Options:
    """A call with a mask, which knows of the sequences only if Transformers saw their positions."""
    return pattern.split_options(
        q_offsets, lambda: _same_sequence(q_offsets, k_offsets, pattern.sizes)
    )


def split_given(
    visible: Options,
    biases: list[torch.Tensor],
    sizes: tuple[int, int, int],
    q_offsets: Any,
    k_offsets: Any,
) -> Options:
    """A call with any other mask. There is only one `mask` keyword, so an array joins `biases`."""
    same, mask = _same_sequence(q_offsets, k_offsets, sizes), visible.get("mask")
    if isinstance(mask, torch.Tensor):
        biases.append(torch.where(mask, 0.0, -torch.inf))
        mask = None

    def within_sequences(b: Any, h: Any, p: Any, j: Any) -> Any:
        return same(b, p, j) if mask is None else same(b, p, j) & mask(b, h, p, j)

    return visible | {"mask": within_sequences}


def _same_sequence(q_offsets: Any, k_offsets: Any, sizes: tuple[int, int, int]) -> Rule:
    """Whether two tokens of a row share a sequence. Tokens after the last one make another."""
    batch, length, keys = sizes
    if length != keys:
        raise rapt.UnsupportedError(
            f"cu_seq_lens_q comes with a mask for {length} queries and {keys} keys; expected "
            "self-attention with no earlier tokens and no static cache. Pass use_cache=False."
        )
    offsets, others = torch.as_tensor(q_offsets), torch.as_tensor(k_offsets)
    if offsets.ndim != 1 or offsets.is_floating_point() or offsets.shape != others.shape:
        raise rapt.ArgumentError(
            f"cu_seq_lens_q is {offsets.dtype} of shape {tuple(offsets.shape)} and cu_seq_lens_k "
            f"has shape {tuple(others.shape)}; expected two equal vectors of integers."
        )
    row_starts = torch.arange(batch, device=offsets.device) * length
    valid = (
        (offsets == others).all()
        & (offsets[1:] >= offsets[:-1]).all()
        & ((offsets >= 0) & (offsets <= batch * length)).all()
        & (row_starts[:, None] == offsets).any(1).all()
    )
    stray: Any = 0
    if offsets.is_cuda:
        # The host would have to wait, so the kernels find a read that is out of range instead.
        stray = ~valid * batch
    elif torch.compiler.is_compiling():
        assert valid, "cu_seq_lens_q and cu_seq_lens_k do not describe the tokens of the batch"
    elif not valid:
        raise rapt.ArgumentError(
            f"cu_seq_lens_q is {offsets} and cu_seq_lens_k is {others}; expected equal offsets "
            f"that rise from 0 to at most {batch * length}, and start a sequence at each row's "
            f"first token (there are {batch} rows of {length})."
        )
    tokens = torch.arange(batch * length, device=offsets.device)
    ids = torch.searchsorted(offsets.contiguous(), tokens, right=True).view(batch, length)
    return lambda b, p, j: ids[b + stray if offsets.is_cuda else b, p] == ids[b, j]


def prepare_batch(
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
        # In release 5.17 the layer has neither stored the new tokens nor fetched the old ones.
        indices = keywords["read_index"], keywords["write_index"]
        stored = keywords["cache"].update(key, value, module.layer_idx, *indices)
        key, value = (states.transpose(0, 1)[None] for states in stored)
    return key, value, (keywords.get("cu_seq_lens_q"), k_offsets)


def _layer_window(module: Any) -> int | None:
    """The window by which the manager sizes this layer's cache. Not every layer passes it on."""
    window: int | None = getattr(module.config, "sliding_window", None)
    kinds = getattr(module.config, "layer_types", None)
    return window if kinds is None or kinds[module.layer_idx] == "sliding_attention" else None
