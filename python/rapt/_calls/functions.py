"""A call's mask and score functions, as the text and arrays that an operator can carry.

A score function becomes `_score_text` and `_score_tables`. A callable mask becomes one of these:

- a function: `_mask_text` and `_mask_tables`;
- a block mask that is yet to be built: those, and `_mask_sizes`;
- a block mask: `_mask_bytes`;
- a `Rebuildable`: all of those, though it may leave the text to the bytes.

A GPU's kernels evaluate a function, so there nothing is built. A block mask's bytes are still those
of the host, by which their copy on the GPU is found.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from rapt import _native
from rapt._arrays import Kind, gpu_device, is_on_gpu, is_tensor, viewer_for
from rapt._calls.parameters import Call, name_of
from rapt._errors import wrong_type
from rapt._trace import trace_mask, trace_score
from rapt.masks._block_mask import BlockMask, Sizes, is_build_of

# The last mask that was built in place of an outdated one, by the memory of that one's bytes.
_replacements: WeakKeyDictionary[object, _native.BlockMask] = WeakKeyDictionary()


@dataclass(eq=False)
class Rebuildable:
    """A function, with blocks that serve it unless it has changed. An operator finds out which."""

    blocks: BlockMask
    text: str | None  # None stands for that of the blocks, which a graph then need not know.
    tables: Sequence[Any]
    sizes: Sizes


def add_score(call: Call, score_mod: Any) -> None:
    q = call["q"]
    in_float64 = "float64" in str(getattr(q, "dtype", None))
    function = trace_score(score_mod, in_float64=in_float64, device=gpu_device(q))
    call["_score_text"], call["_score_tables"] = function.text, list(function.tables)


def _add_mask_function(call: Call, text: str | None, tables: Sequence[Any]) -> None:
    if text is not None:
        call["_mask_text"] = text
    # No gradient flows through a bool.
    call["_mask_tables"] = [table.detach() if is_tensor(table) else table for table in tables]


def add_mask(call: Call, mask: Any) -> None:
    """For any mask but an array."""
    if not callable(mask):
        if not isinstance(mask, Rebuildable):
            expected = "a bool array, a function of (b, h, p, j) or a rapt.BlockMask"
            if hasattr(mask, "mask_mod"):
                expected += ". A mask of FlexAttention goes to rapt.compat.flex.flex_attention"
            raise wrong_type("mask", mask, expected)
        call["_mask_bytes"], call["_mask_sizes"] = mask.blocks._bytes, list(mask.sizes)
        _add_mask_function(call, mask.text, mask.tables)
    # The Dynamo of PyTorch 2.6 cannot ask a closure for its type.
    elif not (hasattr(mask, "_bytes") and isinstance(mask, BlockMask)):
        function = trace_mask(mask, device=gpu_device(call["q"]))
        _add_mask_function(call, function.text, function.tables)
    elif mask._is_pending():
        call["_mask_sizes"] = list(mask._sizes)
        _add_mask_function(call, mask._function.text, mask._function.tables)
    else:
        if gpu_device(call["q"]) is not None:
            mask._hold_as_tensor()
        call["_mask_bytes"] = mask._bytes


def without_mask(call: Call) -> Call:
    return {key: value for key, value in call.items() if not key.startswith(("mask", "_mask"))}


def blocks_for(kind: Kind, q: Any, call: Call) -> _native.BlockMask | None:
    """The block mask of a call that has bytes or sizes. With None, its function is evaluated."""
    view, on_gpu = viewer_for(kind), is_on_gpu(q)
    text, data = call.get("_mask_text", ""), call.get("_mask_bytes")
    tables = [
        view(name_of(call, "_mask_tables", n), table)
        for n, table in enumerate(call.get("_mask_tables", ()))
    ]
    if data is not None:
        blocks = _native.BlockMask.view(view("mask", data))
        is_current = "_mask_sizes" not in call
        if not is_current and not (on_gpu and tables):
            text = text or blocks.text
            is_current = is_build_of(blocks, text, tables, call["_mask_sizes"])
        if is_current:
            return blocks.on_device(kind.kept_copy(data, q)) if on_gpu else blocks
    if on_gpu:
        return None
    if data is None:
        return _native.BlockMask.build(_native.Function(text, tables), call["_mask_sizes"])
    return _replacement(data, text, tables, call["_mask_sizes"])


def _replacement(
    outdated: Any, text: str, tables: list[_native.Array], sizes: Sequence[int]
) -> _native.BlockMask:
    memory = outdated.untyped_storage()
    blocks = _replacements.get(memory)
    if blocks is None or not is_build_of(blocks, text, tables, sizes):
        blocks = _native.BlockMask.build(_native.Function(text, tables), sizes)
        _replacements[memory] = blocks
    return blocks
