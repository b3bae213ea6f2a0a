"""Grids of block classes: (B, H, rows, columns) of int8, and Flex's lists of the same."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import rapt
from rapt._arrays.torch import internals, library
from rapt._errors import ArgumentError
from rapt._trace import Traced, trace_mask

HIDDEN, PARTIAL, FULL = 0, 1, 2
# What `of_unread_lists` gives the blocks of a row whose list is wrong.
FAULTY = 3

Shape = tuple[int, int, int, int]  # B, H, queries, keys.
Pair = tuple[int, int]  # For queries and for keys.
# The numbers and indices of the partial blocks, and then of the full ones.
Lists = tuple[Tensor, Tensor, Tensor | None, Tensor | None]
# The bytes of a list's numbers, where its entries lie among its indices, and their bytes.
_Entries = tuple[bytes, NDArray[np.intp], bytes]

# What `still_hold` looks for, by the memory of the classes. No one edits those.
_entries: WeakKeyDictionary[object, list[_Entries]] = WeakKeyDictionary()


def counts(lengths: Pair, size: Pair) -> Pair:
    """The rows and columns of blocks that cover these lengths."""
    return (lengths[0] + size[0] - 1) // size[0], (lengths[1] + size[1] - 1) // size[1]


def of_function(mask_mod: Callable[..., Any], shape: Shape, size: Pair, gpu: Any) -> Tensor:
    """A function's classes, on the CPU wherever its tensors lie."""
    traced = trace_mask(mask_mod, device=gpu)
    if not internals.is_intercepted():
        return _of_function(traced.text, list(traced.tables), list(shape), list(size))
    tables = [torch.as_tensor(table).detach() for table in traced.tables]
    classes: Tensor = _OF_FUNCTION(traced.text, tables, list(shape), list(size))
    return classes


def of_built(built: rapt.BlockMask, shape: Shape, size: Pair) -> Tensor:
    """The classes of the part of a mask that has this shape."""
    batch, heads, q_len, kv_len = shape
    rows, columns = counts((q_len, kv_len), size)
    classes = torch.as_tensor(built.blocks(size), device="cpu")[:batch, :heads, :rows, :columns]
    classes = classes.expand(batch, heads, rows, columns).contiguous()
    # Flex's kernels need the function to hide what lies past the lengths.
    if q_len % size[0]:
        classes[:, :, -1].clamp_(max=PARTIAL)
    if kv_len % size[1]:
        classes[..., -1].clamp_(max=PARTIAL)
    return classes


def lists_of(mask: Any) -> Lists:
    return mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices


def of_lists(mask: Any, unedited: Tensor | None = None) -> Tensor:
    """The classes that the lists of a mask, Rapt's or PyTorch's, hold at this moment.

    If they hold just the `unedited` ones, every block is partial, and so is left to the function.
    """
    read = _OF_LISTS if internals.is_intercepted() else _of_lists
    grid = list(counts(mask.seq_lengths, mask.BLOCK_SIZE))
    classes: Tensor = read(*lists_of(mask), unedited, grid)
    return classes


def of_unread_lists(mask: Any) -> Tensor:
    """`of_lists` for a call on a GPU, which the host must not wait for to check the lists."""
    return _classes(*lists_of(mask), list(counts(mask.seq_lengths, mask.BLOCK_SIZE)), False)


def still_hold(lists: Lists, classes: Tensor) -> bool:
    """Whether lists on the CPU are as `to_list` made them of these classes.

    Values are compared, since PyTorch keeps no count of a write through `.data` or NumPy. Only the
    listed entries are, so a sparse mask's lists cost a call far less than their size.
    """
    memory = classes.untyped_storage()
    expected = _entries.get(memory)
    if expected is None:
        expected = _entries[memory] = [_entries_of(classes.numpy() == x) for x in (PARTIAL, FULL)]
    shape = classes.shape
    for numbers, indices, (lengths, slots, entries) in zip(
        lists[::2], lists[1::2], expected, strict=True
    ):
        if numbers is None or indices is None:
            continue
        if indices.shape != shape or numbers.numpy().tobytes() != lengths:
            return False
        if indices.numpy().take(slots).tobytes() != entries:
            return False
    return True


def _entries_of(is_listed: NDArray[np.bool_]) -> _Entries:
    lengths = is_listed.sum(-1, dtype=np.int32)
    slots = np.flatnonzero(np.arange(is_listed.shape[-1]) < lengths[..., None])
    return lengths.tobytes(), slots, is_listed.nonzero()[-1].astype(np.int32).tobytes()


def to_list(is_listed: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, how many blocks are listed, and all its columns with those first."""
    order = torch.argsort((~is_listed).to(torch.int8), dim=-1, stable=True)
    return is_listed.sum(-1, dtype=torch.int32), order.to(torch.int32).contiguous()


def check_list(prefix: str, numbers: object, indices: object) -> None:
    names = f"{prefix}kv_num_blocks and {prefix}kv_indices"
    if not isinstance(numbers, Tensor) or not isinstance(indices, Tensor):
        raise rapt.ArgumentTypeError(
            f"{names} are of types {type(numbers).__name__} and {type(indices).__name__}; "
            "expected two tensors"
        )
    if numbers.dtype not in _INTEGERS or indices.dtype not in _INTEGERS:
        raise rapt.ArgumentTypeError(
            f"{names} are {numbers.dtype} and {indices.dtype}; expected integers"
        )
    if not 2 <= indices.dim() <= 4 or numbers.shape != indices.shape[:-1]:
        raise ArgumentError(
            f"{names} have shapes {tuple(numbers.shape)} and {tuple(indices.shape)}; "
            "expected (B, H, rows) and (B, H, rows, entries)"
        )


_INTEGERS = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)


def _of_function(text: str, tables: list[Tensor], shape: list[int], size: list[int]) -> Tensor:
    batch, heads, q_len, kv_len = shape
    built = rapt.block_mask(Traced(text, tuple(tables)), q_len, kv_len, batch=batch, heads=heads)
    return of_built(built, (batch, heads, q_len, kv_len), (size[0], size[1]))


def _of_lists(*arguments: Any) -> Tensor:
    numbers, indices, full_numbers, full_indices, unedited, grid = arguments
    if unedited is not None and still_hold(arguments[:4], unedited):
        return torch.full((*unedited.shape[:2], *grid), PARTIAL, dtype=torch.int8, device="cpu")
    return _classes(numbers, indices, full_numbers, full_indices, grid, True)


def _classes(
    numbers: Tensor,
    indices: Tensor,
    full_numbers: Tensor | None,
    full_indices: Tensor | None,
    grid: list[int],
    may_read: bool,
) -> Tensor:
    is_partial, is_faulty = _listed("", numbers, indices, grid, may_read)
    classes = is_partial.to(torch.int8)
    if full_numbers is not None and full_indices is not None:
        is_full, is_full_faulty = _listed("full_", full_numbers, full_indices, grid, may_read)
        if is_full.shape != classes.shape:
            raise ArgumentError(
                f"full_kv_num_blocks has shape {tuple(full_numbers.shape)}; "
                f"expected that of kv_num_blocks, {tuple(numbers.shape)}"
            )
        classes, is_faulty = classes.masked_fill(is_full, FULL), is_faulty | is_full_faulty
    return classes.masked_fill(is_faulty, FAULTY).contiguous()


def _listed(
    prefix: str, numbers: Tensor, indices: Tensor, grid: list[int], may_read: bool
) -> tuple[Tensor, Tensor]:
    """Marks the blocks of one list, and its wrong rows unless it `may_read` them and raise.

    It may cover more than the grid, if the lengths were cut.
    """
    check_list(prefix, numbers, indices)
    rows, columns = grid
    *_, listed_rows, entries = indices.shape
    if listed_rows < rows:
        raise ArgumentError(
            f"{prefix}kv_indices has {listed_rows} rows of blocks; "
            f"expected the {rows} that seq_lengths and BLOCK_SIZE call for"
        )
    is_miscounted = (numbers < 0) | (numbers > entries)
    if may_read and is_miscounted.any():
        raise ArgumentError(
            f"{prefix}kv_num_blocks holds {int(numbers[is_miscounted][0])}; "
            f"expected 0 to {entries}, the entries in a row of {prefix}kv_indices"
        )
    limit = max(columns, entries)
    indices = indices.long()
    is_entry = torch.arange(entries, device=indices.device) < numbers[..., None]
    is_stray = is_entry & ((indices < 0) | (indices >= limit))
    if may_read and is_stray.any():
        raise ArgumentError(
            f"{prefix}kv_indices lists the block {int(indices[is_stray][0])}; "
            f"expected 0 to {limit - 1}"
        )
    # What lies past a row's count means nothing, and goes to a spare column.
    marks = is_entry.new_zeros((*numbers.shape, limit + 1))
    marks.scatter_(-1, torch.where(is_entry & ~is_stray, indices, limit), True)
    is_faulty = (is_miscounted | is_stray.any(-1))[..., None]
    planes = (None,) * (4 - marks.dim())
    return marks[planes][:, :, :rows, :columns], is_faulty[planes][:, :, :rows]


def _shape_of_function(_text: str, _tables: object, shape: list[int], size: list[int]) -> Tensor:
    grid = counts((shape[2], shape[3]), (size[0], size[1]))
    return torch.empty((*shape[:2], *grid), dtype=torch.int8, device="cpu")


def _shape_of_lists(numbers: Tensor, *arguments: Any) -> Tensor:
    return numbers.new_empty((*(1, 1, *numbers.shape)[-3:-1], *arguments[-1]), dtype=torch.int8)


# Both functions read their tensors' values, which a compiler can only leave to an operator.
_OF_FUNCTION = library.define(
    "blocks_of_function",
    "(str text, Tensor[] tables, SymInt[] shape, SymInt[] size) -> Tensor",
    _of_function,
    _shape_of_function,
    tags=library.READS_ON_HOST,
)
_OF_LISTS = library.define(
    "blocks_of_lists",
    "(Tensor numbers, Tensor indices, Tensor? full_numbers, Tensor? full_indices, "
    "Tensor? unedited, SymInt[] grid) -> Tensor",
    _of_lists,
    _shape_of_lists,
    tags=library.READS_ON_HOST,
)
