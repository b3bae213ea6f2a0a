"""A mask function, analysed once for many calls."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rapt import _native, _scalars
from rapt._arrays import has_torch, has_values, host_view, is_intercepted, is_tensor, view
from rapt._errors import ArgumentError, wrong_type
from rapt._files import write_atomically
from rapt._trace import Traced, trace_mask
from rapt._typing import MaskFunction
from rapt.masks._mask import Mask

if TYPE_CHECKING:
    import torch

# The sizes are q_len, kv_len, batch and heads.
Sizes = tuple[int, int, int, int]


class BlockMask(Mask):
    """Which blocks of a mask are hidden, partial or full. `rapt.block_mask` makes one.

    It is a value that never changes: one array of bytes, which holds the function's expression, a
    copy of its tables, and the blocks. Two are equal if their expressions, tables and sizes are.
    It is also a mask function, and combines with others as those of `rapt.masks` do.
    """

    __module__ = "rapt"

    def __init__(
        self,
        *,
        _sizes: Sizes,
        _function: Traced,
        _host: _native.BlockMask | None = None,
        _bytes: Any = None,
        _gpu: str | None = None,
    ) -> None:
        self._sizes = _sizes
        self._function = _function  # Its tables are the copies.
        # The next two are None if a graph made the mask. Its size would depend on the data, so
        # the operators get its function and build it, as does its first use outside the graph.
        self._host = _host
        self._bytes = _bytes  # Of a built mask, a call reads only this.
        # When a mask moves to a GPU, its bytes stay on the host and identify their copy there.
        # When it moves to any other device, the bytes themselves move.
        self._gpu = _gpu

    @property
    def q_len(self) -> int:
        """It covers the positions from 0 up to this."""
        return self._sizes[0]

    @property
    def kv_len(self) -> int:
        """It covers the keys from 0 up to this."""
        return self._sizes[1]

    @property
    def batch(self) -> int:
        """How many sequences it was built for. It serves any number if it does not use b."""
        return self._sizes[2]

    @property
    def heads(self) -> int:
        """How many query heads it was built for. It serves any number if it does not use h."""
        return self._sizes[3]

    @property
    def shape(self) -> Sizes:
        """(batch, heads, q_len, kv_len), as of the array that it stands for."""
        return self.batch, self.heads, self.q_len, self.kv_len

    @property
    def ndim(self) -> int:
        return len(self._sizes)

    @property
    def nbytes(self) -> int:
        """Its size in memory, and in a file."""
        return self._host_bytes().size

    @property
    def device(self) -> str:
        """Such as "cpu" or "cuda:0"."""
        return self._gpu or (str(self._bytes.device) if is_tensor(self._bytes) else "cpu")

    def __call__(self, b: Any, h: Any, p: Any, j: Any) -> Any:
        return self._function(b, h, p, j)

    def blocks(self, size: int | Sequence[int] = (128, 128)) -> NDArray[np.int8]:
        """Each block's kind: 0 if none of its pairs is visible, 1 if some are, and 2 if all are.

        Args:
            size: A block's positions and keys: one number for both, or a pair.

        Returns:
            (batch, heads, rows, columns). A block at the edge is judged by the pairs it has.
        """
        queries, keys = _scalars.extents("size", size, 2)
        rows, columns = -(-self.q_len // queries), -(-self.kv_len // keys)
        return self._built().blocks(queries, keys).reshape(self.batch, self.heads, rows, columns)

    def picture(self, b: int = 0, h: int = 0, *, cells: int = 16) -> str:
        """One sequence and head, with queries down, keys across and at most `cells` to a side."""
        cells = min(_scalars.at_least(1, "cells", cells), 2**31 - 1)  # C++ has a lower limit.
        return self._built().picture(_scalars.integer("b", b), _scalars.integer("h", h), cells)

    def __repr__(self) -> str:
        device = "" if self.device == "cpu" else f", device={self.device!r}"
        return (
            f"BlockMask(q_len={self.q_len}, kv_len={self.kv_len}, "
            f"batch={self.batch}, heads={self.heads}{device})"
        )

    def __str__(self) -> str:
        if 0 in self._sizes or self._is_pending():
            return repr(self)
        return f"{self!r}\n{self.picture().rstrip()}"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, BlockMask):
            return NotImplemented
        return np.array_equal(self._host_bytes(), other._host_bytes())

    def __hash__(self) -> int:
        return hash(self._sizes)

    def to(self, device: str | int | torch.device, non_blocking: bool = False) -> BlockMask:
        """The same mask, tables included, on a PyTorch device.

        A call on a GPU makes that copy by itself, so this only does it sooner. It waits for the GPU
        in neither case, and the calls of every stream wait for the copy.
        """
        if not has_torch() and device == "cpu":
            return self
        tensors = _tensors()
        target = tensors.device_of(device)
        if self._is_pending():
            return self  # The operators build it from wherever its tables lie.
        self._hold_as_tensor()
        data = self._bytes
        if target.type not in ("cpu", "cuda"):
            return self._holding(tensors.move(data, target, non_blocking))
        if not (is_tensor(data) and data.is_cpu):
            data = tensors.hold(self._host_bytes())
        gpu = tensors.copy_to_gpu(data, target) if target.type == "cuda" else None
        return self._holding(data, gpu=gpu)

    def pin_memory(self) -> BlockMask:
        """The same mask in page-locked memory. `DataLoader(pin_memory=True)` calls this."""
        return self._holding(_tensors().pin(self._host_bytes()))

    def is_pinned(self) -> bool:
        return self._gpu is None and is_tensor(self._bytes) and bool(self._bytes.is_pinned())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the mask to a file, whole or not at all. C++ reads the same form."""
        write_atomically(_path(path), self._host_bytes().data)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> BlockMask:
        """Read what `save` wrote, in this release or an earlier one. No code in it can run."""
        data = _path(path).read_bytes()
        try:
            return from_bytes(data)
        except ArgumentError as error:
            raise ArgumentError(f"{os.fspath(path)}: {error}") from None

    def __getstate__(self) -> bytes:
        return self._host_bytes().tobytes()

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(vars(from_bytes(state)))

    def __deepcopy__(self, memo: object = None) -> BlockMask:
        # Nothing in a mask changes, so a copy shares its memory and keeps its device.
        return self._holding(self._bytes, gpu=self._gpu)

    __copy__ = __deepcopy__

    def _holding(self, data: Any, gpu: str | None = None) -> BlockMask:
        return BlockMask(
            _sizes=self._sizes, _function=self._function, _host=self._host, _bytes=data, _gpu=gpu
        )

    def _hold_as_tensor(self) -> None:
        """A mask from before PyTorch was imported needs a tensor, by which GPU copies are found."""
        if not is_intercepted() and not is_tensor(self._bytes):
            self._bytes = _tensors().hold(self._bytes)

    def _built(self) -> _native.BlockMask:
        if self._host is None:
            if not all(has_values(table) for table in self._function.tables):
                raise ArgumentError(f"{self!r} has tables without values; expected real tensors")
            host = _build(self._function, self._sizes)
            self._bytes, self._host = _wrap(host)._bytes, host
        return self._host

    def _is_pending(self) -> bool:
        """Whether it is still only a function. Asking builds it, if that can be done."""
        if self._bytes is None and _can_build(self._function):
            self._built()
        return self._bytes is None

    def _host_bytes(self) -> NDArray[np.uint8]:
        return self._built().bytes.to_numpy()

    def _serves(self, traced: Traced, sizes: Sizes) -> bool:
        """Whether it answers as `traced` would, if that were built now for these sizes."""
        if not traced.tables and self._host is not None:
            return self._function.text == traced.text and _covers(self._sizes, sizes, traced.text)
        return is_build_of(self._built(), traced.text, _lend_tables(traced), sizes)


def block_mask(
    fn: MaskFunction, q_len: int, kv_len: int, *, batch: int = 1, heads: int = 1
) -> BlockMask:
    """Analyse a mask function once, for any number of calls.

    The time and the memory follow the mask's edges, not its area. The function's tables are copied,
    so later changes to them have no effect. The GIL is released meanwhile.

    It is built on the host, so reading a table that lies on a GPU waits for that GPU. The mask then
    serves calls on any device.

    Args:
        fn: (b, h, p, j) -> bool, true where the query at position p may see key j.
        q_len: The mask covers the positions from 0 up to this. A call may use any of them.
        kv_len: The same for the keys.
        batch: How many sequences to cover, if the function uses b.
        heads: How many query heads to cover, if it uses h.

    Raises:
        rapt.TableIndexError: The answer for a covered pair needs a read that is out of range.
    """
    if not callable(fn):
        expected = "a mask function. rapt.masks.from_dense makes one of an array"
        raise wrong_type("fn", fn, expected)
    sizes = (
        _scalars.at_least(0, "q_len", q_len),
        _scalars.at_least(0, "kv_len", kv_len),
        _scalars.at_least(0, "batch", batch),
        _scalars.at_least(0, "heads", heads),
    )
    function = trace_mask(fn, "fn")
    if not _can_build(function):
        import rapt._arrays.torch.inputs as inputs

        copies = tuple(inputs.frozen("a table of fn", table) for table in function.tables)
        function = Traced(function.text, copies)
        return BlockMask(_sizes=sizes, _function=function)
    return _wrap(_build(function, sizes))


def _can_build(function: Traced) -> bool:
    return not is_intercepted() and all(has_values(table) for table in function.tables)


def _lend_tables(function: Traced) -> list[_native.Array]:
    """Masks are built on the host, wherever their tables lie."""
    return [host_view(f"table {n} of fn", table) for n, table in enumerate(function.tables)]


def _bits(table: _native.Array) -> NDArray[Any]:
    """As floats, a NaN would differ from itself, and the two zeros would not."""
    array = table.to_numpy()
    return array.view(f"u{array.itemsize}") if array.dtype.kind == "f" else array


def _covers(built: Sequence[int], needed: Sequence[int], text: str) -> bool:
    """A function that does not use b, or h, serves any number of sequences, or of heads."""
    return (
        built[0] >= needed[0]
        and built[1] >= needed[1]
        and (built[2] >= needed[2] or "batch" not in text.split(";"))
        and (built[3] >= needed[3] or "head" not in text.split(";"))
    )


def is_build_of(
    mask: _native.BlockMask, text: str, tables: Sequence[_native.Array], sizes: Sequence[int]
) -> bool:
    """Whether the mask was built from this function as its tables stand, and covers these sizes."""
    if mask.text != text or not _covers(mask.sizes, sizes, text):
        return False
    return all(
        copy.dtype == table.dtype and np.array_equal(_bits(copy), _bits(table))
        for copy, table in zip(mask.tables, tables, strict=True)
    )


def _build(function: Traced, sizes: Sizes) -> _native.BlockMask:
    return _native.BlockMask.build(_native.Function(function.text, _lend_tables(function)), sizes)


def from_bytes(data: bytes) -> BlockMask:
    return _wrap(_native.BlockMask.load(view("the saved mask", np.frombuffer(data, np.uint8))))


def _wrap(host: _native.BlockMask) -> BlockMask:
    """A program that uses PyTorch gets tensors, which its graphs and autograd take with no copy."""
    data: Any = host.bytes.to_numpy()
    tables: list[Any]
    if has_torch():
        data, tables = _tensors().hold(data), [_tensors().table(x) for x in host.tables]
    else:
        # NumPy alone has no bfloat16.
        tables = [x.to_dlpack() if x.dtype == "bfloat16" else x.to_numpy() for x in host.tables]
    function = Traced(host.text, tuple(tables))
    return BlockMask(_sizes=host.sizes, _function=function, _host=host, _bytes=data)


def _path(path: object) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise wrong_type("path", path, "a str or a Path")
    return Path(path)


def _tensors() -> Any:
    """The module that holds masks as tensors. Its first use makes BlockMask known to PyTorch."""
    import rapt.masks._tensors as tensors

    if not _scalars.is_compiling():
        tensors.register(BlockMask, from_bytes)
    return tensors


# torch.load and torch.export.load need the class before any mask has been made.
if has_torch():
    _tensors()
