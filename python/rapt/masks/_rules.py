"""What each mask of `rapt.masks` means. The arguments have been checked.

Range analysis bounds each operation alone, so it is exact where each index occurs once in a
comparison. Hence `p - j <= left`, and a disjunction in place of a clamp. The rules use operators
only, so they also run on integers, NumPy arrays and tensors.
"""

from typing import Any

from rapt._trace import table, trust


def _everything(j: Any) -> Any:
    return j == j


def _within(left: Any, right: Any, b: Any, p: Any, j: Any) -> Any:
    left, right = _of_sequence(left, b), _of_sequence(right, b)
    if left is None:
        return _everything(j) if right is None else j - p <= right
    return p - j <= left if right is None else (p - j <= left) & (j - p <= right)


def _unwrapped(position: Any, size: int) -> Any:
    """A negative position is out of range, where a negative index would count from the end."""
    return position - (position < 0) * size


def _shared(index: Any, size: int) -> Any:
    """An axis of size 1 broadcasts."""
    return 0 if size == 1 else index


def _of_sequence(values: Any, b: Any) -> Any:
    """Reads one number for all sequences, or an array of (B,)."""
    if not hasattr(values, "shape"):
        return values
    return table(values)[_shared(b, values.shape[0])] if values.ndim else table(values)[()]


def _of_token(values: Any, b: Any, token: Any) -> Any:
    """Reads an array of (L,) or (B, L)."""
    if values.ndim == 1:
        return table(values)[token]
    return table(values)[_shared(b, values.shape[0]), token]


def _of_pair(values: Any, b: Any, h: Any, row: Any, column: Any) -> Any:
    """Reads an array of (rows, columns) or (B, H, rows, columns)."""
    if values.ndim == 2:
        return table(values)[row, column]
    return table(values)[_shared(b, values.shape[0]), _shared(h, values.shape[1]), row, column]


@trust
def causal(b: Any, h: Any, p: Any, j: Any) -> Any:
    return j <= p


@trust
def window(left: Any, right: Any, b: Any, h: Any, p: Any, j: Any) -> Any:
    return _within(left, right, b, p, j)


@trust
def prefix(length: Any, b: Any, h: Any, p: Any, j: Any) -> Any:
    return j < _of_sequence(length, b)


@trust
def padding(keys: Any, b: Any, h: Any, p: Any, j: Any) -> Any:
    if getattr(keys, "ndim", 0) == 2:
        return _of_token(keys, b, j) != 0
    return j < _of_sequence(keys, b)


@trust
def documents(ids: Any, b: Any, h: Any, p: Any, j: Any) -> Any:
    return _of_token(ids, b, _unwrapped(p, ids.shape[-1])) == _of_token(ids, b, j)


def documents_that_end(ids: Any, ends: Any, p: Any, j: Any) -> Any:
    """`ids` is (L,) and `ends` (documents,). An id that `ends` lacks is a read out of range."""
    return ends[ids[_unwrapped(p, ids.shape[0])]] == ends[ids[j]]


@trust
def chunks(size: Any, left: Any, right: Any, b: Any, h: Any, p: Any, j: Any) -> Any:
    size = _of_sequence(size, b)
    return _within(left, right, b, p // size, j // size)


@trust
def global_tokens(tokens: Any, b: Any, h: Any, p: Any, j: Any) -> Any:
    if getattr(tokens, "ndim", 0) == 0:
        count = _of_sequence(tokens, b)
        return ((p >= 0) & (p < count)) | (j < count)
    return _of_token(tokens, b, _unwrapped(p, tokens.shape[-1])) | _of_token(tokens, b, j)


def _near(query: Any, key: Any, size: int, extent: int) -> Any:
    """Whether the key is among the `size` around the query, moved inwards to fit in `extent`."""
    offset = key - query
    is_after_start = (offset >= -(size // 2)) | (key >= extent - size)
    is_before_end = (offset < size - size // 2) | (key < size)
    return is_after_start & is_before_end


@trust
def neighbourhood(
    grid: tuple[int, ...], size: tuple[int, ...], b: Any, h: Any, p: Any, j: Any
) -> Any:
    step = 1
    for extent in grid:
        step *= extent
    seen = (p >= 0) & (p < step) & (j < step)
    for axis, extent in enumerate(grid):
        step //= extent
        query, key = (p // step, j // step) if step > 1 else (p, j)
        if axis > 0:
            query, key = query % extent, key % extent
        seen = seen & _near(query, key, size[axis], extent)
    return seen


@trust
def from_dense(array: Any, b: Any, h: Any, p: Any, j: Any) -> Any:
    rows, columns = array.shape[-2:]
    return _of_pair(array, b, h, 0 if rows == 1 else _unwrapped(p, rows), _shared(j, columns))


@trust
def from_blocks(array: Any, size: tuple[int, int], b: Any, h: Any, p: Any, j: Any) -> Any:
    return _of_pair(array, b, h, _unwrapped(p // size[0], array.shape[-2]), j // size[1])
