"""The common masks, as values that pickle and combine with `&`, `|` and `~`.

Each is a mask function of (b, h, p, j): the sequence, the query head, the query's position and the
key. A mask refers to the arrays that it is given, and reads them at each use. An array that is too
short for a call raises `rapt.TableIndexError`. A batch or head axis of size 1 is shared.
"""

from collections.abc import Sequence

from rapt import _scalars
from rapt._arrays import is_array as _is_array
from rapt._errors import ArgumentError, ArgumentTypeError, wrong_type
from rapt._typing import AnyArray
from rapt.masks import _arguments, _lengths, _rules
from rapt.masks._arguments import BOOL, INTEGERS
from rapt.masks._mask import Mask
from rapt.masks._mask import Rule as _Rule

__all__ = [
    "Mask",
    "causal",
    "chunks",
    "documents",
    "from_blocks",
    "from_dense",
    "global_tokens",
    "neighbourhood",
    "padding",
    "prefix",
    "window",
]

_TOKENS = {1: "(L,)", 2: "(B, L)"}


def causal() -> Mask:
    """Keeps j <= p, as `causal=True` does."""
    return _Rule(_rules.causal)


def window(left: int | None, right: int | None) -> Mask:
    """Keeps p - left <= j <= p + right, as `window=(left, right)` does. None is an open side."""
    return _Rule(_rules.window, _arguments.side("left", left), _arguments.side("right", right))


def prefix(length: int | Sequence[int] | AnyArray) -> Mask:
    """Keeps the first `length` keys: one length, or (B,). `prefix(n) | causal()` is a prefix LM."""
    return _Rule(_rules.prefix, _arguments.lengths("length", length))


def padding(keys: int | Sequence[int] | AnyArray) -> Mask:
    """Keeps the keys that exist. As with `key_mask`, no query is hidden and no position moves.

    Args:
        keys: How many keys come before the padding, as one length or (B,). Or, for padding
            anywhere, (B, Lk) of bool or 0/1.
    """
    if not _arguments.is_number(keys):
        keys = _arguments.array("keys", keys, BOOL + INTEGERS, {0: "()", 1: "(B,)", 2: "(B, Lk)"})
    if getattr(keys, "ndim", 0) < 2:
        return _Rule(_rules.padding, _arguments.lengths("keys", keys))
    _arguments.check_counts("keys", keys, most=1)
    return _Rule(_rules.padding, keys)


def documents(
    ids: Sequence[int] | AnyArray | None = None, *, lengths: Sequence[int] | AnyArray | None = None
) -> Mask:
    """Keeps the pairs that lie in one document. Give one of the two arguments.

    Args:
        ids: Each token's document, as integers of (L,) or (B, L).
        lengths: The lengths of documents that are laid end to end, alike in every sequence.
            The host reads their sum here, so on a GPU `ids` saves a wait.
    """
    if (ids is None) == (lengths is None):
        given = "neither ids nor" if ids is None else "both ids and"
        raise ArgumentTypeError(f"documents was given {given} lengths; expected one of them")
    if _is_array(lengths):
        return _lengths.DocumentsOfLengths(lengths)
    if ids is None:
        return _Rule(_rules.documents, _lengths.from_sequence(lengths))
    return _Rule(_rules.documents, _arguments.array("ids", ids, INTEGERS, _TOKENS))


def chunks(size: int, *, left: int | None = 0, right: int | None = 0) -> Mask:
    """Keeps the query's own chunk of `size` tokens, `left` chunks before it and `right` after it.

    None is an open side, so `chunks(size, left=None)` is block-causal.
    """
    sides = _arguments.side("left", left), _arguments.side("right", right)
    return _Rule(_rules.chunks, _arguments.count(1, "size", size), *sides)


def global_tokens(tokens: int | Sequence[bool] | AnyArray) -> Mask:
    """Keeps the pairs whose query or key is global. Join it to a local mask with `|`.

    Args:
        tokens: How many of the first tokens are global, or bool flags of (L,) or (B, L).
    """
    if _arguments.is_number(tokens) or getattr(tokens, "ndim", None) == 0:
        return _Rule(_rules.global_tokens, _arguments.lengths("tokens", tokens))
    return _Rule(_rules.global_tokens, _arguments.array("tokens", tokens, BOOL, _TOKENS))


def neighbourhood(grid: Sequence[int], size: int | Sequence[int]) -> Mask:
    """Keeps the box of keys around each query, for tokens that fill a grid row by row.

    At a border the box moves inwards, so every query sees as many keys. An even size reaches one
    further back than forward. Tokens past the grid's end see nothing and are not seen.

    Args:
        grid: (height, width), or the extents of any other number of axes.
        size: The box's extent: one for all axes, or one for each.
    """
    if not isinstance(grid, (list, tuple)):
        raise wrong_type("grid", grid, "its extents, such as (height, width)")
    extents = _scalars.extents("grid", grid, max(len(grid), 1))
    sizes = _scalars.extents("size", size, len(extents))
    for axis, extent in enumerate(extents):
        if sizes[axis] > extent:
            raise ArgumentError(f"size is {sizes}; expected a box that fits in the grid {extents}")
    return _Rule(_rules.neighbourhood, extents, sizes)


def from_dense(array: AnyArray) -> Mask:
    """Keeps the pairs that a bool array marks: (L, Lk), or (B, H, L, Lk) with any axes of size 1.

    Row p belongs to the position p, where an array passed as `mask=` has a row for each query.
    """
    shapes = {2: "(L, Lk)", 4: "(B, H, L, Lk)"}
    return _Rule(_rules.from_dense, _arguments.array("array", array, BOOL, shapes))


def from_blocks(array: AnyArray, size: int | Sequence[int]) -> Mask:
    """Keeps the whole blocks that a bool array marks.

    Args:
        array: (rows, columns) or (B, H, rows, columns), with an entry for each block.
        size: A block's positions and keys: one number for both, or a pair.
    """
    shapes = {2: "(rows, columns)", 4: "(B, H, rows, columns)"}
    array = _arguments.array("array", array, BOOL, shapes)
    return _Rule(_rules.from_blocks, array, _scalars.extents("size", size, 2))
