"""Turns a Flex mask, Rapt's or PyTorch's own, into the `mask` of `rapt.attention`.

Each call traces the mask's function, and builds blocks only if the expression or its tables differ
from those of the last ones. The host would have to wait to compare tables that lie on a GPU, so
there a function with tables is left to the kernels.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as pytorch

import rapt
from rapt._arrays import gpu_device, is_on_gpu, is_tensor
from rapt._arrays.torch import internals
from rapt._calls.functions import Rebuildable
from rapt._errors import ArgumentError, wrong_type
from rapt._trace import Traced, has_been_traced, trace_mask
from rapt.compat.flex import _blocks
from rapt.compat.flex._block_mask import BlockMask, up_to_date
from rapt.compat.flex._functions import Mod
from rapt.masks._block_mask import Sizes

# PyTorch's mark of a mask that fits any lengths, such as the one that stands for no mask.
_UNBOUNDED_BLOCK = 1 << 30

# What `BlockMask._built` is for a mask whose lists decide. It lets layers share one building.
_built_within_lists: WeakKeyDictionary[pytorch.BlockMask, rapt.BlockMask] = WeakKeyDictionary()


def mask_option(mask: object, query: Tensor, key: Tensor) -> Any:
    if not isinstance(mask, pytorch.BlockMask):
        raise wrong_type("block_mask", mask, "the result of create_block_mask, or None")
    batch, heads, q_len, _ = query.shape
    kv_len, gpu = key.shape[2], gpu_device(query)
    sizes, lengths = (q_len, kv_len, batch, heads), mask.seq_lengths
    if lengths[0] != q_len or lengths[1] != kv_len:
        _check_unbounded(mask, q_len, kv_len)
    own = mask if isinstance(mask, BlockMask) and mask._function_decides() else None
    function = _within_blocks(mask, batch, heads) if own is None else own._function

    traced = trace_mask(function, device=gpu)
    if internals.is_intercepted():
        # Where a mask holds only an expression, the graph gets that as data too, and so serves
        # the next such mask whatever its function is.
        return _for_operator(mask, traced, has_been_traced(function), sizes, gpu)

    built = _built_within_lists.get(mask) if own is None else own._built
    if gpu is not None and traced.tables:
        if built is None or any(is_on_gpu(table) for table in traced.tables):
            return traced
        return built if built._serves(traced, sizes) else traced
    built = up_to_date(built, traced, sizes)
    if own is None:
        _built_within_lists[mask] = built
    else:
        own._built = built
    return built


def _for_operator(
    mask: pytorch.BlockMask, traced: Traced, is_data: bool, sizes: Sizes, gpu: Any
) -> Traced | Rebuildable:
    if gpu is not None and traced.tables:
        return traced
    tables = [x.cpu() if is_tensor(x) and is_on_gpu(x) else x for x in traced.tables]
    built = mask._built if isinstance(mask, BlockMask) else None
    if built is None or built._bytes is None:
        return Traced(traced.text, tuple(tables))
    return Rebuildable(built, None if is_data else traced.text, tables, sizes)


def _check_unbounded(mask: pytorch.BlockMask, q_len: int, kv_len: int) -> None:
    if mask.BLOCK_SIZE[0] == _UNBOUNDED_BLOCK and mask.BLOCK_SIZE[1] == _UNBOUNDED_BLOCK:
        return
    mask_q_len, mask_kv_len = mask.seq_lengths
    message = (
        f"block_mask is for {mask_q_len} queries and {mask_kv_len} keys, but the call has "
        f"{q_len} and {kv_len}; expected a mask of the call's lengths."
    )
    if mask_q_len >= q_len and mask_kv_len >= kv_len:
        message += f" block_mask._adjust({q_len}, {kv_len}) keeps its first queries and keys."
    raise ArgumentError(message)


def _listed_classes(mask: pytorch.BlockMask) -> Tensor:
    # Merely reading the lists changes nothing, but they may have been edited since.
    unedited = mask._first_listed if isinstance(mask, BlockMask) else None
    if gpu_device(mask.kv_indices) is None:
        return _blocks.of_lists(mask, unedited)
    classes = _blocks.of_unread_lists(mask)
    if unedited is None:
        return classes
    unedited = unedited[:, :, : classes.shape[2], : classes.shape[3]]
    if unedited.shape != classes.shape:
        return classes
    return torch.where((classes == unedited).all(), _blocks.PARTIAL, classes)


def _within_blocks(mask: pytorch.BlockMask, batch: int, heads: int) -> Mod:
    """The function of a mask whose lists decide which blocks are visited."""
    classes = _listed_classes(mask)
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
        if is_on_gpu(classes):
            # A wrong list becomes a read that is out of range, which the kernels report.
            block = classes[(*plane, row + (block == _blocks.FAULTY) * classes.shape[2], column)]
        is_kept = mask_mod(b, h, q_idx, kv_idx)
        return (block == _blocks.FULL) | ((block == _blocks.PARTIAL) & is_kept)

    return visible
