"""A function that has been traced."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Final, TypeGuard

from rapt._arrays import is_tensor
from rapt._errors import ArgumentError, ArgumentTypeError
from rapt._trace import dtypes
from rapt._trace.evaluate import ARGUMENTS, check_count, evaluate
from rapt._trace.nodes import as_value, elementwise, result_type
from rapt._trace.stand_in import StandIn, shown
from rapt._trace.table import contents
from rapt._trace.value import Value, lift, tape_of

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

            return on_tensors.evaluate(self.text, self.tables, arguments)
        contents.were_read = True
        return evaluate(self.text, self.tables, arguments)[()]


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
    check_count(function.text, arguments)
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
