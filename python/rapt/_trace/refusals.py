"""The errors for what has a meaning on tensors, but none that tracing can give it.

Each is an UnsupportedError, which is how a rerouted call finds its way to PyTorch.
"""

from collections.abc import Callable
from typing import NoReturn

from rapt._errors import ArgumentError, ArgumentTypeError, UnsupportedError


class UntraceableError(UnsupportedError, ArgumentTypeError):
    """A value is used in a way that only a real tensor can be."""


class TooLargeError(UnsupportedError, ArgumentError):
    """A function passes a limit of expressions."""


class NoRuleError(UnsupportedError):
    """Rapt has no rule for an operation, or for its arguments. PyTorch may yet decompose it."""


class _UnknownOperationError(NoRuleError, AttributeError):
    """For hasattr, a missing method must be an AttributeError."""


def unknown(name: str) -> NoRuleError:
    return _UnknownOperationError(
        f"{name} is not an operation that Rapt can trace; expected one of those in "
        "docs/functions.md. Write it with those, or compute it beforehand and read it from a table"
    )


def _not_known_yet(use: str, way_out: str) -> Callable[..., NoReturn]:
    def refuse(*_args: object, **_kwargs: object) -> NoReturn:
        raise UntraceableError(
            f"a traced value is {use}, but it stands for every position at once. {way_out}"
        )

    return refuse


as_bool = _not_known_yet(
    "used as a Python bool, by if, and, or, not, in, min, max or a chain such as a < b < c",
    "Use &, | and ~ for logic, and torch.where, torch.minimum or torch.maximum to choose, "
    "or NumPy's functions of the same names",
)
as_index = _not_known_yet(
    "used as a Python integer, such as an index into a list or a dict",
    "Put the entries in a tensor or in rapt.table(entries), and index that",
)
as_number = _not_known_yet(
    "turned into a Python number",
    "Use it as it is, with the functions of torch or NumPy in place of those of math, "
    "torch.isin in place of in, and .to(dtype) to change its type",
)
as_array = _not_known_yet(
    "used to index a NumPy array, or turned into one",
    "Write rapt.table(array)[index] in place of array[index]",
)
