"""The gather and the scatter with which DINOv2 and its descendants drop samples from a block."""

from collections.abc import Sequence

import torch
from torch import Tensor


def index_select_cat(sources: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    """The chosen rows of each source, end to end along one axis."""
    pairs = zip(sources, indices, strict=True)
    return torch.cat([source.index_select(0, rows).flatten() for source, rows in pairs])


def scaled_index_add(
    input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None = None, alpha: float = 1.0
) -> Tensor:
    """`input[index] += alpha * scaling * source`, in place."""
    scaled = source if scaling is None else source * scaling
    return input.index_add_(0, index, scaled.to(input.dtype), alpha=alpha)
