"""The arithmetic of rotary embeddings: positions, rotation, and writing in place."""

import torch
from torch import Tensor
from torch.nn import functional

from rapt import _scalars
from rapt._errors import ArgumentError
from rapt.compat._tensors import check_axes


def split_pairs(x: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    """The first and the second member of each pair of channels."""
    half = x.shape[-1] // 2
    return (x[..., 0::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])


def join_pairs(first: Tensor, second: Tensor, interleaved: bool) -> Tensor:
    return torch.stack((first, second), -1 if interleaved else -2).flatten(-2)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotates the first R channels of (..., H, D) by the angles (..., R / 2), in 32 bits or 64."""
    channels = 2 * cos.shape[-1]
    if channels > x.shape[-1]:
        raise ArgumentError(
            f"cos has shape {tuple(cos.shape)}, so it rotates {channels} channels; "
            f"expected at most the {x.shape[-1]} of a head"
        )
    wide = torch.promote_types(x.dtype, torch.float32)
    cos, sin = cos.to(wide).unsqueeze(-2), sin.to(wide).unsqueeze(-2)
    # The gradient of a table needs x as it is now, and x may be about to be overwritten.
    pairs = x[..., :channels].to(wide, copy=cos.requires_grad or sin.requires_grad)
    a, b = split_pairs(pairs, interleaved)
    rotated = join_pairs(a * cos - b * sin, a * sin + b * cos, interleaved).to(x.dtype)
    return rotated if channels == x.shape[-1] else torch.cat((rotated, x[..., channels:]), -1)


def rotate_by_position(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    seqlen_offsets: int | Tensor,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """Rotates each token of (B, L, H, D), or of (tokens, H, D), by its row of the tables."""
    check_axes("cos", cos, "positions", "pairs")
    check_axes("sin", sin, "positions", "pairs")
    if sin.shape != cos.shape:
        raise ArgumentError(f"sin has shape {tuple(sin.shape)}; expected cos's, {tuple(cos.shape)}")

    if isinstance(seqlen_offsets, Tensor):
        sequences = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
        if seqlen_offsets.shape not in ((), (sequences,)):
            raise ArgumentError(
                f"seqlen_offsets has shape {tuple(seqlen_offsets.shape)}; "
                f"expected an int, or one for each sequence: ({sequences},)"
            )
        sequence, index, is_rotated = locate(x, cu_seqlens)
        positions = index + seqlen_offsets.expand(sequences)[sequence]
        is_rotated = is_rotated & (positions >= 0) & (positions < cos.shape[0])
    elif cu_seqlens is None:
        rows = _rows(seqlen_offsets, x.shape[1], cos)
        return rotate(x, cos[rows], sin[rows], interleaved)
    else:
        _, index, is_rotated = locate(x, cu_seqlens)
        positions = index + seqlen_offsets
        if x.is_cuda:
            # The host cannot read the lengths, and a stray index would stop the GPU. So a token
            # past the tables finds a row of NaN.
            _rows(seqlen_offsets, 0, cos)
            positions = positions.clamp(max=cos.shape[0])
            cos, sin = (
                functional.pad(table, (0, 0, 0, 1), value=torch.nan) for table in (cos, sin)
            )
        # A graph cannot read the lengths; there, indexing the table finds the same fault.
        elif not torch.compiler.is_compiling() and is_rotated.any():
            _rows(seqlen_offsets, int(index[is_rotated].max()) + 1, cos)

    positions = torch.where(is_rotated, positions, 0)
    rotated = rotate(x, cos[positions], sin[positions], interleaved)
    return torch.where(is_rotated[..., None, None], rotated, x)


def overwrite(x: Tensor, rotated: Tensor) -> Tensor:
    """Writes `rotated` over `x`, and returns a tensor that has those values and their history."""
    try:
        return x.copy_(rotated)
    except RuntimeError:
        if not x.requires_grad:
            raise
    # Autograd lets nothing overwrite a leaf, or one of several views such as those of `unbind`.
    # flash-attn's kernels do so behind its back, and programs rely on that.
    x.data.copy_(rotated.detach())
    return rotated


def _rows(offset: int, length: int, table: Tensor) -> slice:
    first = _scalars.integer("seqlen_offsets", offset)
    if first < 0 or first + length > table.shape[0]:
        raise ArgumentError(
            f"seqlen_offsets is {first}, so {length} tokens reach position {first + length - 1}; "
            f"expected positions within the {table.shape[0]} rows of cos and sin"
        )
    return slice(first, first + length)


def locate(x: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """For each token: its sequence, its index there, and whether any sequence owns it."""
    if cu_seqlens is None:
        sequence, index = (torch.arange(size, device=x.device) for size in x.shape[:2])
        return sequence[:, None], index, x.new_ones((), dtype=torch.bool)
    tokens = torch.arange(x.shape[0], device=x.device)
    sequence = torch.searchsorted(cu_seqlens.contiguous(), tokens, right=True) - 1
    is_owned = (sequence >= 0) & (sequence < cu_seqlens.shape[0] - 1)
    sequence = torch.where(is_owned, sequence, 0)
    return sequence, tokens - cu_seqlens[sequence], is_owned
