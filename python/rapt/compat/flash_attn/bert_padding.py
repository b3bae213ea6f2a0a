"""Moving between padded batches and the packed form that the varlen functions take."""

import torch
from torch import Tensor
from torch.nn import functional

from rapt._errors import ArgumentError
from rapt.compat._tensors import check_axes
from rapt.compat.flash_attn._rearrange import rearrange
from rapt.compat.flash_attn._version import presented_before

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "rearrange",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]

_Unpadded = tuple[Tensor, Tensor, Tensor, int]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows of `input` that `indices` names."""
    return input[indices]


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of `input` that `indices` names, and `input` itself."""
    return input[indices], input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows of zeros, with `values` in those that `indices` names."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`: (tokens, ...) becomes (batch, seqlen, ...), with zeros as padding."""
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return rows.view(batch, seqlen, *rows.shape[1:])


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor] | _Unpadded:
    """Packs the real tokens of a padded batch.

    Args:
        hidden_states: (B, L, ...).
        attention_mask: (B, L), nonzero at the real tokens.
        unused_mask: (B, L), nonzero at further tokens to keep room for.

    Returns:
        The tokens of either mask, (tokens, ...); their indices among all B * L; B + 1 int32
        offsets; the longest length; and each sequence's int32 count of real tokens. The last is
        left out if the presented version is older than 2.7.
    """
    _check_mask("attention_mask", attention_mask, hidden_states)
    kept = used = attention_mask != 0
    if unused_mask is not None:
        _check_mask("unused_mask", unused_mask, hidden_states)
        kept = used | (unused_mask != 0)
    unpadded = _unpad(hidden_states, kept, kept.sum(-1))
    return unpadded if presented_before(2, 7) else (*unpadded, used.sum(-1, dtype=torch.int32))


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> _Unpadded:
    """`unpad_input` for rows that each hold several sequences, and then padding.

    Each row of the (B, L) mask lists the lengths of its sequences, filled up with zeros. The
    results are the first four of `unpad_input`.
    """
    lengths = attention_mask_in_length
    _check_mask("attention_mask_in_length", lengths, hidden_states)
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _unpad(hidden_states, kept, lengths[lengths != 0])


def _check_mask(name: str, mask: Tensor, hidden_states: Tensor) -> None:
    check_axes(name, mask, "batch", "tokens")
    if mask.shape != hidden_states.shape[:2]:
        raise ArgumentError(
            f"{name} has shape {tuple(mask.shape)}; expected the first two axes of hidden_states, "
            f"which has shape {tuple(hidden_states.shape)}"
        )


def _unpad(hidden_states: Tensor, kept: Tensor, lengths: Tensor) -> _Unpadded:
    indices = kept.flatten().nonzero().flatten()
    # The leading zero is the first offset, and also the longest length of an empty batch.
    lengths = functional.pad(lengths, (1, 0))
    offsets = lengths.cumsum(0, dtype=torch.int32)
    return hidden_states.flatten(0, 1)[indices], indices, offsets, int(lengths.max().item())
