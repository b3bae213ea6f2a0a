"""Turns a Flex mask, Rapt's or PyTorch's own, into the `mask` of `rapt.attention`.

A mask follows its tensors, by comparing them with those that it was built from. On a GPU the host
would have to wait for that, so there a function with tensors is left to the kernels.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as pytorch

import rapt
from rapt import _scalars
from rapt._arrays import gpu_device
from rapt._errors import ArgumentError
from rapt._torch import internals
from rapt._trace import has_been_traced, trace_mask
from rapt.compat.flex import _blocks
from rapt.compat.flex._block_mask import BlockMask, covers, up_to_date
from rapt.compat.flex._functions import Mod

# What `BlockMask._built` is for Rapt's masks. It lets the layers of a model share one building.
_built_for_pytorchs: WeakKeyDictionary[pytorch.BlockMask, rapt.BlockMask] = WeakKeyDictionary()


def mask_option(mask: object, shape: _blocks.Shape, gpu: torch.device | None) -> Any:
    batch, heads, q_len, kv_len = shape
    if not isinstance(mask, pytorch.BlockMask):
        raise _scalars.wrong_type("block_mask", mask, "the result of create_block_mask, or None")
    _check_lengths(mask, q_len, kv_len)
    classes = _deciding_classes(mask)
    function = mask.mask_mod if classes is None else _within_blocks(mask, classes, batch, heads)

    if internals.is_intercepted():
        built = mask._built if classes is None and isinstance(mask, BlockMask) else None
        if built is None or not has_been_traced(function) or not covers(built, shape):
            return function
        if gpu is not None and function.tables:
            return function
        # The graph gets the mask as data, and so serves the next one whatever its function is.
        return built._following(function.tables)
    traced = trace_mask(function, device=gpu)
    if gpu is not None and traced.tables:
        return traced
    if isinstance(mask, BlockMask):
        built = mask._built = up_to_date(mask._built, traced, shape)
    else:
        built = up_to_date(_built_for_pytorchs.get(mask), traced, shape)
        _built_for_pytorchs[mask] = built
    return built


def _check_lengths(mask: pytorch.BlockMask, q_len: int, kv_len: int) -> None:
    mask_q_len, mask_kv_len = mask.seq_lengths
    if mask_q_len == q_len and mask_kv_len == kv_len:
        return
    message = (
        f"block_mask is for {mask_q_len} queries and {mask_kv_len} keys, but the call has "
        f"{q_len} and {kv_len}; expected a mask of the call's lengths."
    )
    if mask_q_len >= q_len and mask_kv_len >= kv_len:
        message += f" block_mask._adjust({q_len}, {kv_len}) keeps its first queries and keys."
    raise ArgumentError(message)


def _classes_of(mask: pytorch.BlockMask) -> Tensor:
    is_unread = gpu_device(mask.kv_indices) is not None
    return _blocks.of_unread_lists(mask) if is_unread else _blocks.of_lists(mask)


def _deciding_classes(mask: pytorch.BlockMask) -> Tensor | None:
    """The blocks that the mask's lists give it, or None if its function alone decides."""
    if not isinstance(mask, BlockMask) or mask._planes is None:
        return _classes_of(mask)
    if mask._first_listed is None:
        return None
    # Merely reading the lists changes nothing, but they may have been edited since.
    classes = _classes_of(mask)
    first = mask._first_listed[:, :, : classes.shape[2], : classes.shape[3]]
    if first.shape != classes.shape:
        return classes
    if internals.is_intercepted() or classes.is_cuda:
        return torch.where((classes == first).all(), _blocks.PARTIAL, classes)
    return None if torch.equal(classes, first) else classes


def _within_blocks(mask: pytorch.BlockMask, classes: Tensor, batch: int, heads: int) -> Mod:
    for name, size, needed in (("B", classes.shape[0], batch), ("H", classes.shape[1], heads)):
        if size != 1 and size < needed:
            raise ArgumentError(
                f"block_mask lists blocks for {name} = {size}; expected 1, or query's {needed}"
            )
    mask_mod = mask.mask_mod
    q_size, kv_size = mask.BLOCK_SIZE

    def visible(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        # Leaving out an index that is not needed lets the sequences or heads share one plane.
        plane = b if classes.shape[0] > 1 else 0, h if classes.shape[1] > 1 else 0
        row, column = q_idx // q_size, kv_idx // kv_size
        block = classes[(*plane, row, column)]
        if classes.is_cuda:
            # A wrong list becomes a read that is out of range, which the kernels report.
            block = classes[(*plane, row + (block == _blocks.FAULTY) * classes.shape[2], column)]
        is_kept = mask_mod(b, h, q_idx, kv_idx)
        return (block == _blocks.FULL) | ((block == _blocks.PARTIAL) & is_kept)

    return visible
