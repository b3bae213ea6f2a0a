"""Flex's `BlockMask`, over Rapt's own."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as pytorch

import rapt
from rapt import _scalars
from rapt._arrays import gpu_device
from rapt._arrays.torch import inputs, internals
from rapt._errors import ArgumentError, Error, UnsupportedError
from rapt._trace import Traced, has_been_traced, trace_mask
from rapt._trace.traced import check_version, for_pickling
from rapt.compat.flex import _blocks
from rapt.compat.flex._blocks import FULL, HIDDEN, PARTIAL, Lists, Pair
from rapt.compat.flex._functions import (
    Device,
    Mod,
    check_function,
    checked_shape,
    gpu_or_none,
    noop_mask,
)
from rapt.masks import _pytrees as pytrees
from rapt.masks._block_mask import Sizes

_PICKLE_VERSION = 1
_BY_ROW = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
_BY_COLUMN = ("q_num_blocks", "q_indices", "full_q_num_blocks", "full_q_indices")


def _index_array(name: str) -> Any:
    """An attribute that is made when it is first asked for."""

    def read(mask: BlockMask) -> Tensor | None:
        if name not in mask._arrays:
            mask._make_lists(name)
        return mask._arrays[name]

    def write(mask: BlockMask, array: Tensor | None) -> None:
        if name in _BY_ROW:
            mask._follow_lists()
        mask._arrays[name] = array

    return property(read, write)


class BlockMask(pytorch.BlockMask):
    """Which pairs `flex_attention` attends to. It pickles, deep-copies and pins.

    One from `create_block_mask` means just what its function says. One that was given lists of
    blocks, by `from_kv_blocks`, by indexing, or by a change to its lists or its `mask_mod`, keeps
    the pairs in its full blocks, and those in its partial blocks that the function keeps.

    Either calls its function at each use, and so follows whatever that reads. A pickle holds the
    function's expression at that time, with its tensors.
    """

    __module__ = "rapt.compat.flex"

    kv_num_blocks = _index_array("kv_num_blocks")
    kv_indices = _index_array("kv_indices")
    full_kv_num_blocks = _index_array("full_kv_num_blocks")
    full_kv_indices = _index_array("full_kv_indices")
    q_num_blocks = _index_array("q_num_blocks")
    q_indices = _index_array("q_indices")
    full_q_num_blocks = _index_array("full_q_num_blocks")
    full_q_indices = _index_array("full_q_indices")
    # These order the sums of PyTorch's backward pass. Rapt's have a fixed order already.
    dq_write_order = dq_write_order_full = dq_kv_order = dq_kv_order_spt = None

    def __init__(
        self,
        seq_lengths: Pair,
        kv_num_blocks: Tensor | None,
        kv_indices: Tensor | None,
        full_kv_num_blocks: Tensor | None = None,
        full_kv_indices: Tensor | None = None,
        q_num_blocks: Tensor | None = None,
        q_indices: Tensor | None = None,
        full_q_num_blocks: Tensor | None = None,
        full_q_indices: Tensor | None = None,
        BLOCK_SIZE: int | Pair = 128,
        mask_mod: Mod = noop_mask,
        dq_write_order: Tensor | None = None,
        dq_write_order_full: Tensor | None = None,
        dq_kv_order: Tensor | bool | None = None,
        dq_kv_order_spt: bool | None = None,
    ) -> None:
        _blocks.check_list("", kv_num_blocks, kv_indices)
        if full_kv_num_blocks is not None or full_kv_indices is not None:
            _blocks.check_list("full_", full_kv_num_blocks, full_kv_indices)
        lengths = _checked_pair("seq_lengths", seq_lengths, 0)
        self._start(lengths, BLOCK_SIZE, mask_mod, gpu_device(kv_indices))
        by_row = kv_num_blocks, kv_indices, full_kv_num_blocks, full_kv_indices
        by_column = q_num_blocks, q_indices, full_q_num_blocks, full_q_indices
        self._arrays.update(zip(_BY_ROW + _BY_COLUMN, by_row + by_column, strict=True))

    def _start(
        self, lengths: Pair, size: int | Pair, mask_mod: Mod, gpu: torch.device | None
    ) -> None:
        self.seq_lengths = lengths
        size = size if isinstance(size, (tuple, list)) else (size, size)
        self.BLOCK_SIZE = _checked_pair("BLOCK_SIZE", size, 1)
        check_function("mask_mod", mask_mod)
        self._function = mask_mod
        self._arrays: dict[str, Tensor | None] = {}
        # While the function alone decides, the mask's B and H. None once the lists do.
        self._planes: Pair | None = None
        self._has_full_blocks = True
        self._device = torch.device("cpu") if gpu is None else gpu
        # What the lists held when they were made, by which an edit in place is seen.
        self._first_listed: Tensor | None = None
        # The last mask that Rapt built of the function alone. It is checked before each use.
        self._built: rapt.BlockMask | None = None

    @classmethod
    def from_kv_blocks(
        cls,
        kv_num_blocks: Tensor,
        kv_indices: Tensor,
        full_kv_num_blocks: Tensor | None = None,
        full_kv_indices: Tensor | None = None,
        BLOCK_SIZE: int | Pair = 128,
        mask_mod: Mod | None = None,
        seq_lengths: Pair | None = None,
        compute_q_blocks: bool = True,
        *,
        dq_write_order: Tensor | None = None,
        dq_write_order_full: Tensor | None = None,
        dq_kv_order: Tensor | bool | None = None,
    ) -> BlockMask:
        """A mask from lists of its partial and its full blocks, which it refers to.

        `mask_mod` applies within the partial blocks, and by default keeps all. The lengths are by
        default the last two sizes of `kv_indices` times the block size. The backward pass works
        whatever `compute_q_blocks` says.
        """
        mask = cls(
            (0, 0) if seq_lengths is None else seq_lengths,
            kv_num_blocks,
            kv_indices,
            full_kv_num_blocks,
            full_kv_indices,
            BLOCK_SIZE=BLOCK_SIZE,
            mask_mod=noop_mask if mask_mod is None else mask_mod,
        )
        if seq_lengths is None:
            rows, columns = kv_indices.shape[-2:]
            mask.seq_lengths = rows * mask.BLOCK_SIZE[0], columns * mask.BLOCK_SIZE[1]
        if compute_q_blocks:
            mask._arrays = {name: mask._arrays[name] for name in _BY_ROW}
        return mask

    @property
    def mask_mod(self) -> Mod:
        """The function that it was given, or after a pickle that function's expression."""
        return self._function

    @mask_mod.setter
    def mask_mod(self, mask_mod: Mod) -> None:
        check_function("mask_mod", mask_mod)
        if self._function_decides():
            self._drop_outdated_lists()
        self._follow_lists()
        self._function = mask_mod

    @property
    def shape(self) -> tuple[int, ...]:
        planes = self.kv_indices.shape[:-2] if self._planes is None else self._planes
        return (*planes, *self.seq_lengths)

    def to_dense(self) -> Tensor:
        """An int32 for each block: 1 unless it is hidden."""
        is_visible = self._classes() != HIDDEN
        return is_visible.reshape(*self.shape[:-2], *is_visible.shape[-2:]).to(torch.int32)

    def sparsity(self) -> float:
        """The percentage of the blocks that are hidden."""
        classes = self._classes()
        return 100 * (1 - int(classes.count_nonzero()) / max(classes.numel(), 1))

    def to(self, device: Device) -> BlockMask:
        """The same mask on that device. What its function reads stays where it is."""
        moved = self._with_tensors(lambda tensor: tensor.to(device))
        moved._device = torch.device(device)
        if self._built is not None:
            moved._built = self._built.to(device)
        return moved

    def pin_memory(self) -> BlockMask:
        """The same mask in pinned memory. A DataLoader calls this."""
        pinned = self._with_tensors(lambda tensor: tensor.pin_memory())
        if self._built is not None:
            pinned._built = self._built.pin_memory()
        return pinned

    def __getitem__(self, index: Any) -> BlockMask:
        """Select among the batch, the heads and the rows of blocks. No axis is dropped.

        The rows are numbered afresh, so the result needs a new `mask_mod` before it can be used.
        """
        parts = index if isinstance(index, tuple) else (index,)
        if len(parts) > 3:
            raise IndexError(
                f"block_mask has {len(parts)} indices; expected at most 3: "
                "the batch, the head and the block of queries"
            )
        classes, q_len = self._classes(), self.seq_lengths[0]
        for axis, part in enumerate(parts):
            size = classes.shape[axis]
            classes = _select(classes, axis, part)
            if axis == 2:
                is_last = _reaches_the_end(part, size)
                shortfall = size * self.BLOCK_SIZE[0] - q_len if is_last else 0
                q_len = classes.shape[2] * self.BLOCK_SIZE[0] - shortfall
        return self._of_classes(classes, (q_len, self.seq_lengths[1]), _lost_by_indexing)

    def _adjust(self, new_q_len: int, new_kv_len: int) -> BlockMask:
        """The mask of the first so many queries and keys."""
        lengths = (
            _scalars.at_least(0, "new_q_len", new_q_len),
            _scalars.at_least(0, "new_kv_len", new_kv_len),
        )
        if self._function_decides():
            cropped = self._with_tensors(lambda tensor: tensor)
            cropped.seq_lengths, cropped._arrays, cropped._first_listed = lengths, {}, None
            return cropped
        rows, columns = _blocks.counts(lengths, self.BLOCK_SIZE)
        cropped = self._of_classes(self._classes()[:, :, :rows, :columns], lengths, self._function)
        if self._first_listed is not None:
            # The lists may only have been read, and then the function still decides.
            cropped._planes, cropped._built = self._planes, self._built
            cropped._first_listed = self._first_listed[:, :, :rows, :columns].clone()
        return cropped

    def __repr__(self) -> str:
        return f"BlockMask(shape={self.shape}, BLOCK_SIZE={self.BLOCK_SIZE})"

    def __copy__(self) -> BlockMask:
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self), _arrays=dict(self._arrays))
        return duplicate

    def __deepcopy__(self, memo: dict[int, Any]) -> BlockMask:
        """As in PyTorch, a plain function is shared and a callable object is copied."""
        duplicate = memo[id(self)] = object.__new__(type(self))
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        return duplicate

    def __getstate__(self) -> dict[str, Any]:
        is_lost = self._function is _lost_by_indexing
        function = None if is_lost else for_pickling(self._traced())
        return {**vars(self), "_function": function, "version": _PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        version = vars(self).pop("version", 0)
        check_version(version, _PICKLE_VERSION)
        if version > 0:
            function = state["_function"]
            self._function = _lost_by_indexing if function is None else Traced(*function)
        # A graph takes the expression of such a mask from its blocks, so they must have that one.
        function, built = self._function, self._built
        if (
            has_been_traced(function)
            and built is not None
            and built._function.text != function.text
        ):
            self._built = None

    def _traced(self) -> Traced:
        return trace_mask(self._function, device=gpu_or_none(self._device))

    def _with_tensors(self, move: Callable[[Tensor], Tensor]) -> BlockMask:
        def moved(value: Any) -> Any:
            return move(value) if isinstance(value, Tensor) else value

        mask = object.__new__(BlockMask)
        # Each attribute is named, since Dynamo cannot list those of a mask that its graph made.
        mask.seq_lengths, mask.BLOCK_SIZE = self.seq_lengths, self.BLOCK_SIZE
        mask._function, mask._built, mask._device = self._function, self._built, self._device
        mask._planes, mask._has_full_blocks = self._planes, self._has_full_blocks
        mask._first_listed = moved(self._first_listed)
        mask._arrays = {name: moved(array) for name, array in self._arrays.items()}
        function = self._function
        if has_been_traced(function):
            tables = tuple(moved(table) for table in function.tables)
            if any(new is not old for new, old in zip(tables, function.tables, strict=True)):
                mask._function = Traced(function.text, tables)
        return mask

    def _of_classes(self, classes: Tensor, lengths: Pair, mask_mod: Mod) -> BlockMask:
        has_full = self._arrays.get("full_kv_indices", self._has_full_blocks or None) is not None
        lists = _lists(classes, has_full)
        return BlockMask.from_kv_blocks(*lists, self.BLOCK_SIZE, mask_mod, lengths)

    def _function_decides(self) -> bool:
        """Whether the lists are known to have no say. Only the host can see that none is edited."""
        if self._planes is None or self._first_listed is None:
            return self._planes is not None
        if internals.is_intercepted() or not self._first_listed.is_cpu:
            return False
        return _blocks.still_hold(_blocks.lists_of(self), self._first_listed)

    def _classes(self) -> Tensor:
        """What the lists hold, or would hold if they were made now."""
        if self._planes is None or not self._function_decides():
            return _blocks.of_lists(self)
        shape = (*self._planes, *self.seq_lengths)
        if internals.is_intercepted():
            classes = _blocks.of_function(
                self._function, shape, self.BLOCK_SIZE, gpu_or_none(self._device)
            )
        else:
            try:
                self._built = up_to_date(self._built, self._traced(), shape[2:] + shape[:2])
            except UnsupportedError:
                # A call that is left to PyTorch needs lists, and there they are the first ones too.
                if self._built is None:
                    raise
            classes = _blocks.of_built(self._built, shape, self.BLOCK_SIZE)
        return (classes if self._has_full_blocks else classes.clamp(max=PARTIAL)).to(self._device)

    def _make_lists(self, name: str) -> None:
        """Make the four arrays that this one belongs with."""
        if name in _BY_ROW:
            classes = self._classes()
            self._arrays.update(zip(_BY_ROW, _lists(classes, self._has_full_blocks), strict=True))
            self._first_listed = classes
            return
        has_full = self.full_kv_indices is not None
        by_column = _lists(_blocks.of_lists(self).mT, has_full)
        self._arrays = {**dict(zip(_BY_COLUMN, by_column, strict=True)), **self._arrays}

    def _drop_outdated_lists(self) -> None:
        if self._first_listed is not None and not torch.equal(self._first_listed, self._classes()):
            self._arrays, self._first_listed = {}, None

    def _follow_lists(self) -> None:
        """From here on the lists decide which blocks are visited, as they always do in PyTorch."""
        if "kv_indices" not in self._arrays:
            self._make_lists("kv_indices")
        self._planes = self._first_listed = None


def create_block_mask(
    mask_mod: Mod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Device | None = None,
    BLOCK_SIZE: int | Pair = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """Build a function's mask, in time and memory that follow its edges and not its area.

    Args:
        mask_mod: `(b, h, q_idx, kv_idx) -> bool`, true where a query may see a key.
        B: The batch size. None stands for 1, and the mask serves any batch whatever this is.
        H: The query heads. None stands for 1, and the mask serves any number.
        Q_LEN: The queries.
        KV_LEN: The keys.
        device: By default the CPU. On a GPU, the kernels evaluate a function that has captured
            tensors, so nothing is built, and `rapt.check` raises the IndexError.
        BLOCK_SIZE: An int, or one for queries and one for keys. It shapes the lists of blocks, and
            has no bearing on the speed of attention.
        _compile: It has no effect, as there is nothing to compile.
        separate_full_blocks: If false, the lists hold full blocks among the partial ones.
        compute_dq_write_order: It has no effect: the gradient of the query is deterministic.
        dq_kv_order: It has no effect, for the same reason.

    Raises:
        IndexError: The function's answer rests on a read outside a tensor.
    """
    shape = checked_shape(B, H, Q_LEN, KV_LEN)
    mask = object.__new__(BlockMask)
    gpu = gpu_or_none(device)
    mask._start(shape[2:], BLOCK_SIZE, mask_mod, gpu)
    mask._planes = shape[:2]
    mask._has_full_blocks = _scalars.flag("separate_full_blocks", separate_full_blocks)
    if not internals.is_intercepted():
        function = mask._traced()
        if gpu is None or not function.tables:
            mask._built = up_to_date(None, function, shape[2:] + shape[:2])
    return mask if device is None or torch.device(device).type == "cpu" else mask.to(device)


def up_to_date(built: rapt.BlockMask | None, function: Traced, sizes: Sizes) -> rapt.BlockMask:
    """The function's mask as its tables now stand: `built` if that will do, or else a new one."""
    if built is not None and built._serves(function, sizes):
        return built
    q_len, kv_len, batch, heads = sizes
    return rapt.block_mask(function, q_len, kv_len, batch=batch, heads=heads)


def _lost_by_indexing(*_: object) -> NoReturn:
    raise ArgumentError(
        "block_mask came from indexing another mask, which drops its mask_mod; expected a new one "
        "to be assigned, made from the original mask's: part.mask_mod = shifted(whole.mask_mod)"
    )


def _lists(classes: Tensor, has_full: bool) -> Lists:
    partial = _blocks.to_list(classes == PARTIAL)
    return (*partial, *_blocks.to_list(classes == FULL)) if has_full else (*partial, None, None)


def _checked_pair(name: str, value: object, least: int) -> Pair:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise ArgumentError(f"{name} is {value!r}; expected a pair, for queries and for keys")
    return _scalars.at_least(least, name, value[0]), _scalars.at_least(least, name, value[1])


def _select(classes: Tensor, axis: int, part: Any) -> Tensor:
    if isinstance(part, Tensor):
        part = part.reshape(-1)
    elif not isinstance(part, (slice, list)):
        return classes.select(axis, _scalars.integer("block_mask's index", part)).unsqueeze(axis)
    return classes[(*[slice(None)] * axis, part)]


def _reaches_the_end(part: Any, rows: int) -> bool:
    """Whether an index is known to select the last row last. A tensor's values are not read."""
    if isinstance(part, slice):
        return rows - 1 in range(rows)[part]
    return not isinstance(part, (Tensor, list)) and part in (-1, rows - 1)


def _traced_if_possible(mask: BlockMask) -> Traced | None:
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
    """A mask as tensors and a description, for `torch.export`."""
    traced = _traced_if_possible(mask)
    text, tables = (None, ()) if traced is None else (traced.text, traced.tables)
    tensors = {f"table_{n}": inputs.as_tensor("a table", x) for n, x in enumerate(tables)}
    lists = {name: mask._arrays.get(name) for name in _BY_ROW} | {"unedited": mask._first_listed}
    tensors.update({name: array for name, array in lists.items() if array is not None})
    sizes = tuple(mask.seq_lengths), tuple(mask.BLOCK_SIZE), mask._planes
    return tensors, (text, len(tables), *sizes, mask._has_full_blocks, str(mask._device))


def _put_together(tensors: pytrees.Tensors, layout: pytrees.Layout) -> BlockMask:
    mask = object.__new__(BlockMask)
    text, count, mask.seq_lengths, mask.BLOCK_SIZE = layout[:4]
    mask._planes, mask._has_full_blocks, device = layout[4:]
    tables = tuple(tensors[f"table_{n}"] for n in range(count))
    mask._function = _lost_by_indexing if text is None else Traced(text, tables)
    mask._arrays = {name: tensors.get(name) for name in _BY_ROW} if "kv_indices" in tensors else {}
    mask._first_listed, mask._built = tensors.get("unedited"), None
    mask._device = torch.device(device)
    return mask


pytrees.register(BlockMask, _take_apart, _put_together)
# A saved program holds its example inputs. A mask's pickle is data, and runs nothing as it loads.
torch.serialization.add_safe_globals([BlockMask])
