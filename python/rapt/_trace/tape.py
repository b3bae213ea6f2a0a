"""The operations of one function, in the text form that C++ reads."""

import functools
import struct
import zlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rapt._arrays import is_tensor
from rapt._arrays import torch as tensors
from rapt._errors import UnsupportedError
from rapt._trace.refusals import TooLargeError

# These are the limits of rapt::Function.
MAX_NODES = 1 << 16
MAX_TABLES = 1 << 10

# A node is its words and its operands. For "read", the first operand is a table's number.
Node = tuple[str, tuple[int, ...]]


def too_large() -> TooLargeError:
    return TooLargeError(
        f"the function has more than {MAX_NODES} operations; expected fewer. Loops and reductions "
        "are unrolled, so compute long ones beforehand and read the result from a table"
    )


def identity_of(array: Any) -> Hashable:
    """Views of the same NumPy memory are one table. Tensors may differ in their gradients."""
    if type(array) is np.ndarray and array.base is not None:
        return (array.ctypes.data, array.shape, array.strides, array.dtype)
    return id(array)


def _spell(nodes: tuple[Node, ...], answer: int) -> tuple[str, tuple[int, ...]]:
    """The text of what `answer` depends on, and the numbers of the tables that it reads."""
    needed = {answer}
    for number in range(answer, 0, -1):
        if number in needed:
            words, operands = nodes[number]
            needed.update(operands[1:] if words == "read" else operands)
    places: dict[int, str] = {}
    tables: dict[int, int] = {}
    lines: list[str] = []
    for number in sorted(needed):
        words, operands = nodes[number]
        if words == "read":
            words, operands = f"read {tables.setdefault(operands[0], len(tables))}", operands[1:]
        for operand in operands:
            words += places[operand]
        places[number] = f" {len(lines)}"
        lines.append(words)
    return ";".join(lines), tuple(tables)


# A function whose trace cannot be reused still writes the same nodes at most calls.
_MOST_NODES_REMEMBERED = 256
_spell_short = functools.lru_cache(maxsize=64)(_spell)


@dataclass(eq=False, repr=False, slots=True)
class Tape:
    """A node is written once, however often it is asked for. Nothing is shared between tapes."""

    is_mask: bool
    device: Any  # This is the call's torch.device, if that is a GPU.
    stand_in: Callable[[Any], Any]  # This makes what the function is shown of a cell.
    # If set, this tells whether gradients flow through what is being computed now.
    is_recording: Callable[[], bool] | None = None
    may_change_arrays: bool = True  # A function with a complete guard writes to no NumPy array.
    decomposing: list[Any] = field(default_factory=list)  # PyTorch is taking these apart now.
    nodes: list[Node] = field(default_factory=list)
    tables: list[Any] = field(default_factory=list)
    _changes: list[object] = field(default_factory=list)  # Each is as of its table's first use.
    _numbers: dict[Node, int] = field(default_factory=dict)
    _table_numbers: dict[Hashable, int] = field(default_factory=dict)

    def add(self, words: str, operands: tuple[int, ...] = ()) -> int:
        node = (words, operands)
        count = len(self.nodes)
        number = self._numbers.setdefault(node, count)
        if number == count:
            if count >= MAX_NODES:
                raise too_large()
            self.nodes.append(node)
        return number

    def real(self, number: float) -> int:
        return self.add(f"real {struct.pack('>d', number).hex()}")

    def read(self, table: int, indices: list[int]) -> int:
        return self.add("read", (table, *indices))

    def table(self, array: Any, identity: Hashable = None) -> int:
        count = len(self.tables)
        number = self._table_numbers.setdefault(identity or identity_of(array), count)
        if number == count:
            if count >= MAX_TABLES:
                raise TooLargeError(
                    f"the function uses more than {MAX_TABLES} arrays; expected fewer. "
                    "Stack them, and index the stack"
                )
            self.tables.append(array)
            self._changes.append(self._changes_to(array))
        return number

    def _changes_to(self, array: Any) -> object:
        """Something that differs once the array has been changed in place."""
        if is_tensor(array):
            return tensors.internals.changes_to(array)
        if not (isinstance(array, np.ndarray) and self.may_change_arrays):
            return None
        # NumPy counts no changes, so the array is read, without the repeats of a broadcast.
        steps = [slice(None, None, np.sign(by)) if by else slice(1) for by in array.strides]
        distinct = array[(*steps, ...)]
        axes = zip(distinct.shape, distinct.strides, strict=True)
        span = sum((size - 1) * stride for size, stride in axes) // distinct.itemsize + 1
        if 0 < span < distinct.size:  # Sliding windows overlap, and may be vast.
            distinct = np.lib.stride_tricks.as_strided(distinct, (span,), (distinct.itemsize,))
        return zlib.crc32(np.ravel(distinct, "K").view(np.uint8).data)

    def finish(self, answer: int) -> tuple[str, tuple[Any, ...]]:
        """The text and the tables of what `answer` depends on."""
        spell = _spell_short if len(self.nodes) <= _MOST_NODES_REMEMBERED else _spell
        text, tables = spell(tuple(self.nodes), answer)
        # A table is read only later, when every use of it would find its last value.
        used = tuple([self.tables[number] for number in tables])
        if used and list(map(self._changes_to, used)) != [self._changes[n] for n in tables]:
            raise UnsupportedError(
                "it changes a tensor in place after using it; expected a new value, as in x = x + y"
            )
        return text, used
