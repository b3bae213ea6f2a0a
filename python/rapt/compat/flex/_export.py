"""A Flex mask as tensors and a description, for `torch.export`."""

import torch

from rapt._arrays.torch import inputs, internals
from rapt._errors import Error
from rapt._trace import Traced
from rapt.compat.flex._block_mask import BY_ROW, BlockMask, _lost_by_indexing
from rapt.masks import _pytrees as pytrees


def _traced(mask: BlockMask) -> Traced | None:
    if mask._function is _lost_by_indexing:
        return None
    try:
        return mask._traced()
    except Error:
        # A map over a tree never calls the function, so it must not fail for its sake.
        if internals.is_recording():
            raise
        return None


def _take_apart(mask: BlockMask) -> tuple[pytrees.Tensors, pytrees.Layout]:
    traced = _traced(mask)
    text, tables = (None, ()) if traced is None else (traced.text, traced.tables)
    tensors = {f"table_{n}": inputs.as_tensor("a table", x) for n, x in enumerate(tables)}
    lists = {name: mask._arrays.get(name) for name in BY_ROW} | {"unedited": mask._first_listed}
    tensors.update({name: array for name, array in lists.items() if array is not None})
    sizes = tuple(mask.seq_lengths), tuple(mask.BLOCK_SIZE), mask._planes
    return tensors, (text, len(tables), *sizes, mask._has_full_blocks, str(mask._device))


def _put_together(tensors: pytrees.Tensors, layout: pytrees.Layout) -> BlockMask:
    mask = object.__new__(BlockMask)
    text, count, mask.seq_lengths, mask.BLOCK_SIZE = layout[:4]
    mask._planes, mask._has_full_blocks, device = layout[4:]
    tables = tuple(tensors[f"table_{n}"] for n in range(count))
    mask._function = _lost_by_indexing if text is None else Traced(text, tables)
    mask._arrays = {name: tensors.get(name) for name in BY_ROW} if "kv_indices" in tensors else {}
    mask._first_listed, mask._built = tensors.get("unedited"), None
    mask._device = torch.device(device)
    return mask


pytrees.register(BlockMask, _take_apart, _put_together)
# A saved program holds its example inputs. A mask's pickle is data, and runs nothing as it loads.
torch.serialization.add_safe_globals([BlockMask])
