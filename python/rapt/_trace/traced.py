"""A function that has been traced."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Final, TypeGuard

import numpy as np
from numpy.typing import NDArray

from rapt import _native
from rapt._arrays import host_view, is_tensor, kind_of
from rapt._errors import ArgumentError, ArgumentTypeError
from rapt._trace import dtypes
from rapt._trace.nodes import as_value, elementwise, result_type
from rapt._trace.stand_in import StandIn, shown
from rapt._trace.value import Value, lift, tape_of

# In the order of a score function's parameters. A mask function lacks the first.
ARGUMENTS = ("score", "batch", "head", "query", "key")
_COMPARISONS = ("equal", "not_equal", "less", "less_equal")
_CONSTANT_TYPES = {"bool": "bool", "int": "int64", "real": "float64"}


# Were it frozen, the Dynamo of PyTorch 2.6 would guard on the text even where it is not read.
@dataclass(eq=False, repr=False)
class Traced:
    """A plain value: the expression as text, and the captured arrays themselves.

    It can be called like the function that it came from. In another function that is being traced,
    it becomes part of that one. On numbers, arrays or tensors, which broadcast, it is evaluated.
    """

    text: Final[str]
    tables: Final[tuple[Any, ...]]

    @property
    def __name__(self) -> str:
        """Programs name the functions that they build after those that they are given."""
        return "traced"

    def __repr__(self) -> str:
        return (
            f"<traced function: {self.text.count(';') + 1} operations, {len(self.tables)} tables>"
        )

    def __call__(self, b: Any, h: Any, q_idx: Any, kv_idx: Any, last: Any = None) -> Any:
        # Those names let PyTorch, which counts the parameters without defaults, see a mask.
        arguments = (b, h, q_idx, kv_idx) if last is None else (b, h, q_idx, kv_idx, last)
        if any(isinstance(x, StandIn) for x in arguments):
            return shown(splice(self, arguments))
        if any(is_tensor(x) for x in arguments):
            from rapt._trace.torch import evaluate as on_tensors

            return on_tensors.evaluate(self, arguments)
        return evaluate(self, arguments)[()]


def has_been_traced(function: object) -> TypeGuard[Traced]:
    # The Dynamo of PyTorch 2.6 cannot ask a closure for its type, but can for an attribute.
    return hasattr(function, "tables") and isinstance(function, Traced)


def for_pickling(function: Traced) -> tuple[str, tuple[Any, ...]]:
    """A mask function as plain data. No tensor with a history can pass between processes."""
    tables = [x if getattr(x, "is_leaf", True) else x.detach() for x in function.tables]
    return function.text, tuple(tables)


def check_version(version: int, newest: int) -> None:
    if version > newest:
        raise ArgumentError(
            f"a pickled mask has version {version}; expected at most {newest}. Upgrade Rapt"
        )


def check_count(function: Traced, arguments: Sequence[Any]) -> None:
    if len(arguments) == 4 and "score" in function.text:
        raise ArgumentTypeError("a score function is given 4 arguments; expected 5")


def _answer_type(function: Traced) -> str:
    lines = function.text.split(";")
    name, *words = lines[-1].split()
    while name not in (*ARGUMENTS, *_COMPARISONS, *_CONSTANT_TYPES, "convert", "read"):
        name, *words = lines[int(words[-1])].split()
    if name == "convert":
        return words[0]
    if name == "read":
        return dtypes.name_of(function.tables[int(words[0])].dtype)
    if name in ARGUMENTS:
        return "float32" if name == "score" else "int64"
    return _CONSTANT_TYPES.get(name, "bool")


def splice(function: Traced, arguments: Sequence[Any], identities: Sequence[Any] = ()) -> Value:
    """`identities`, if given, tell the tape which of the tables are the same."""
    check_count(function, arguments)
    tape = tape_of(arguments)
    names = ARGUMENTS[-len(arguments) :]
    operands = []
    for name, given in zip(names, lift(tape, arguments), strict=True):
        if name != "score" and dtypes.CATEGORY[result_type(given)] != dtypes.INTEGER:
            raise ArgumentTypeError(f"{name} is {result_type(given)}; expected an integer")
        operands.append(as_value(tape, given, "float32" if name == "score" else "int64"))

    def write(given: tuple[int, ...]) -> int:
        nodes: list[int] = []
        for line in function.text.split(";"):
            name, *words = line.split()
            if name in ARGUMENTS:
                node = given[names.index(name)]
            elif name in _CONSTANT_TYPES:
                node = tape.add(line)
            elif name == "read":
                number = int(words[0])
                table = tape.table(function.tables[number], identities and identities[number])
                node = tape.read(table, [nodes[int(word)] for word in words[1:]])
            elif name == "convert":
                node = tape.add(f"convert {words[0]}", (nodes[int(words[1])],))
            else:
                node = tape.add(name, tuple([nodes[int(word)] for word in words]))
            nodes.append(node)
        return nodes[-1]

    return elementwise(dtypes.COMPUTED_IN[_answer_type(function)], write, operands)


def evaluate(function: Traced, arguments: Sequence[Any]) -> NDArray[Any]:
    """A mask's answers are bools. A score function's are float64 if the scores are."""
    check_count(function, arguments)
    arrays = [np.asarray(x) for x in arguments]
    for name, array in zip(ARGUMENTS[1:], arrays[-4:], strict=True):
        if array.dtype.kind not in "iu":
            raise ArgumentTypeError(f"{name} is {array.dtype}; expected an integer")
    try:
        shape = np.broadcast_shapes(*(array.shape for array in arrays))
    except ValueError:
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise ArgumentError(f"the arguments have shapes {shapes}, which do not broadcast") from None

    def lent(array: NDArray[Any], dtype: Any) -> _native.Array:
        return _native.from_array("argument", np.broadcast_to(np.array(array, dtype), shape))

    is_mask = len(arrays) == 4
    dtype = "bool" if is_mask else "float64" if arrays[0].dtype == np.float64 else "float32"
    answers = np.empty(shape, dtype)
    for table in () if is_mask else function.tables:
        kind_of("a table", table).check_constant("a table", table)
    tables = [host_view("a table", table) for table in function.tables]
    _native.evaluate(
        _native.Function(function.text, tables),
        None if is_mask else lent(arrays[0], dtype),
        [lent(array, np.int64) for array in arrays[-4:]],
        _native.from_array("out", answers),
    )
    return answers
