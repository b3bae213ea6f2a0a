"""A call's mask and score functions, as the text and arrays that an operator can carry.

A score function becomes `score_text` and `score_tables`. A callable mask becomes one of these:

- a function: `mask_text` and `mask_tables`;
- a block mask that is yet to be built: those, and `mask_sizes`;
- a block mask: `mask_is_blocks`, with its bytes in `mask`;
- a `Rebuildable`: all of those, though it may leave the text to the bytes.

A GPU's kernels evaluate a function, so there nothing is built. A block mask's bytes are still those
of the host, by which their copy on the GPU is found.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from rapt import _native, _scalars
from rapt._arrays import Viewer, gpu_device, is_on_gpu, is_tensor, kind_of
from rapt._trace import trace_mask, trace_score
from rapt.masks._block_mask import BlockMask, Sizes, is_build_of

if TYPE_CHECKING:
    from rapt._call import Call

# The last mask that was built in place of an outdated one, by the memory of that one's bytes.
_replacements: WeakKeyDictionary[object, _native.BlockMask] = WeakKeyDictionary()


@dataclass(eq=False)
class Rebuildable:
    """A function, with blocks that serve it unless it has changed. An operator finds out which."""

    blocks: BlockMask
    text: str | None  # None stands for that of the blocks, which a graph then need not know.
    tables: Sequence[Any]
    sizes: Sizes


def normalise_score(call: Call) -> None:
    in_float64 = "float64" in str(getattr(call.q, "dtype", None))
    function = trace_score(call.score_mod, in_float64=in_float64, device=gpu_device(call.q))
    call.score_mod, call.score_text, call.score_tables = None, function.text, list(function.tables)


def _detached(tables: Sequence[Any]) -> list[Any]:
    """No gradient flows through a bool."""
    return [table.detach() if is_tensor(table) else table for table in tables]


def normalise_mask(call: Call) -> None:
    mask = call.mask
    if not callable(mask):
        if not isinstance(mask, Rebuildable):
            expected = "a bool array, a function of (b, h, p, j) or a rapt.BlockMask"
            if hasattr(mask, "mask_mod"):
                expected += ". A mask of FlexAttention goes to rapt.compat.flex.flex_attention"
            raise _scalars.wrong_type("mask", mask, expected)
        call.mask, call.mask_is_blocks = mask.blocks._bytes, True
        call.mask_text, call.mask_sizes = mask.text, list(mask.sizes)
        call.mask_tables = _detached(mask.tables)
    # The Dynamo of PyTorch 2.6 cannot ask a closure for its type.
    elif not (hasattr(mask, "_bytes") and isinstance(mask, BlockMask)):
        function = trace_mask(mask, device=gpu_device(call.q))
        call.mask, call.mask_text = None, function.text
        call.mask_tables = _detached(function.tables)
    elif mask._is_pending():
        call.mask, call.mask_text, call.mask_sizes = None, mask._function.text, list(mask._sizes)
        call.mask_tables = _detached(mask._function.tables)
    else:
        if gpu_device(call.q) is not None:
            mask._hold_as_tensor()
        call.mask, call.mask_is_blocks = mask._bytes, True


def set_mask(options: _native.Options, call: Call, view: Viewer) -> None:
    tables = [view(name, table) for name, table in call.named("mask_tables")]
    text, sizes, on_gpu = call.mask_text or "", call.mask_sizes, is_on_gpu(call.q)
    if call.mask_is_blocks:
        blocks = _native.BlockMask.view(view("mask", call.mask))
        if sizes is not None:
            text = text or blocks.text
        if sizes is None or (not (on_gpu and tables) and is_build_of(blocks, text, tables, sizes)):
            if on_gpu:
                blocks = blocks.on_device(kind_of("q", call.q).kept_copy(call.mask, call.q))
            options.set_block_mask(blocks)
            return
    if sizes is None or on_gpu:
        options.set_mask_function(_native.Function(text, tables))
    elif call.mask_is_blocks:
        options.set_block_mask(_replacement(call.mask, text, tables, sizes))
    else:
        options.set_block_mask(_native.BlockMask.build(_native.Function(text, tables), sizes))


def _replacement(
    outdated: Any, text: str, tables: list[_native.Array], sizes: Sequence[int]
) -> _native.BlockMask:
    memory = outdated.untyped_storage()
    blocks = _replacements.get(memory)
    if blocks is None or not is_build_of(blocks, text, tables, sizes):
        blocks = _native.BlockMask.build(_native.Function(text, tables), sizes)
        _replacements[memory] = blocks
    return blocks
