"""The mask function: turns Transformers' description of a mask into `rapt.attention` keywords."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from transformers import masking_utils

import rapt

from ._lazy_mask import LazyMask


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    local_size: int | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    use_vmap: bool = False,
    **_hints: Any,
) -> LazyMask:
    """Describe the mask of one forward pass, for all the layers of one kind.

    `mask_function` and the padding in `attention_mask` are over absolute positions; the first
    query is at `q_offset` and the first key at `kv_offset`. The hints that allow a mask to be
    skipped are not taken, since a layer with no mask has to guess whether it is causal.
    """
    if attention_mask is not None and attention_mask.ndim != 2:
        raise rapt.ArgumentError(
            f"attention_mask has shape {tuple(attention_mask.shape)}; expected (batch, keys) for "
            "padding, or (batch, heads, queries, keys) for a mask of your own."
        )
    # A static cache hands over its own counter, and advances it before the layers use the mask.
    first_query = int(q_offset)
    description: dict[str, Any] = {
        "batch_size": batch_size,
        "q_length": q_length,
        "kv_length": kv_length,
        "q_offset": first_query,
        "kv_offset": kv_offset,
        "mask_function": mask_function,
        "device": device,
        "use_vmap": use_vmap,
    }

    options = _band_options(mask_function, local_size, q_start=first_query - kv_offset)
    if options is None:
        options = {"mask": masking_utils.sdpa_mask(**description, allow_is_causal_skip=False)}
    if (key_mask := _key_mask(attention_mask, kv_length, kv_offset)) is not None:
        options["key_mask"] = key_mask

    return LazyMask(
        (batch_size, 1, q_length, kv_length),
        dtype,
        device,
        options,
        lambda: masking_utils.eager_mask(**description, attention_mask=attention_mask, dtype=dtype),
    )


def _band_options(
    mask_function: Callable[..., Any], local_size: int | None, q_start: int
) -> dict[str, Any] | None:
    """The keywords that mean the same as `mask_function`, or None if it is no plain band."""
    if mask_function is masking_utils.causal_mask_function:
        return {"causal": True, "q_start": q_start}
    if mask_function is masking_utils.bidirectional_mask_function:
        return {}
    if local_size is None or local_size < 1:
        return None
    # A causal window's size counts the query's own key; a bidirectional one's is a distance.
    if _same_closure(mask_function, masking_utils.sliding_window_causal_mask_function(local_size)):
        return {"causal": True, "window": (local_size - 1, 0), "q_start": q_start}
    if _same_closure(
        mask_function, masking_utils.sliding_window_bidirectional_mask_function(local_size)
    ):
        return {"window": (local_size, local_size), "q_start": q_start}
    return None


def _same_closure(given: object, known: object) -> bool:
    """Whether two functions run the same code over the same captured functions and integers."""
    if isinstance(given, FunctionType) and isinstance(known, FunctionType):
        return given.__code__ is known.__code__ and _same_closure(
            _captures(given), _captures(known)
        )
    if isinstance(given, tuple) and isinstance(known, tuple):
        return len(given) == len(known) and all(map(_same_closure, given, known))
    return isinstance(given, int) and given == known


def _captures(function: FunctionType) -> tuple[object, ...]:
    return tuple(cell.cell_contents for cell in function.__closure__ or ())


def _key_mask(padding: torch.Tensor | None, kv_length: int, kv_offset: int) -> torch.Tensor | None:
    """The padding of the keys that the layers will get, or None if it hides nothing."""
    # A static cache has more slots than the padding has columns; this hides the rest.
    padding = masking_utils.prepare_padding_mask(padding, kv_length, kv_offset)
    if padding is None:
        return None
    key_mask = padding[:, kv_offset : kv_offset + kv_length]
    return None if key_mask.all() else key_mask
