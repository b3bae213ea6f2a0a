"""Mask functions as values, and their combinations."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from rapt._arrays import has_torch
from rapt._errors import ArgumentTypeError, wrong_type
from rapt._scalars import is_compiling
from rapt._trace import trace_mask, trust
from rapt._trace.traced import Traced, check_version, for_pickling
from rapt._typing import MaskFunction

_PICKLE_VERSION = 1


@trust
class Mask:
    """A mask function, (b, h, p, j) -> bool, that pickles and combines with `&`, `|` and `~`.

    The other side of `&` or `|` may be a plain function.
    """

    __module__ = "rapt.masks"
    # Without this, NumPy would answer `array & mask` by combining the mask with each element.
    __array_ufunc__ = None

    def __call__(self, b: Any, h: Any, p: Any, j: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, b, h, p, j)")

    def __and__(self, other: MaskFunction) -> Mask:
        return _Joined(True, self, _operand("&", other))

    def __rand__(self, other: MaskFunction) -> Mask:
        return _Joined(True, _operand("&", other), self)

    def __or__(self, other: MaskFunction) -> Mask:
        return _Joined(False, self, _operand("|", other))

    def __ror__(self, other: MaskFunction) -> Mask:
        return _Joined(False, _operand("|", other), self)

    def __invert__(self) -> Mask:
        return _Inverted(self)

    def __bool__(self) -> bool:
        if has_torch() and not is_compiling():
            import rapt._arrays.torch.internals as internals

            if internals.is_compiler_running():
                return True  # Dynamo itself asks this of whatever it is about to call.
        raise ArgumentTypeError(
            "a mask is neither true nor false; expected &, | or ~ in place of and, or and not"
        )

    def _label(self) -> str:
        """The mask's text as a part of a combination."""
        return repr(self)

    @classmethod
    def _unpickle(cls, version: int, name: str, text: str, tables: tuple[Any, ...]) -> Mask:
        check_version(version, _PICKLE_VERSION)
        return _Plain(Traced(text, tables), name)


# Stored pickles name its subclasses, their attributes and the functions of `_rules`.
class MaskValue(Mask):
    """A copy goes on reading what the original does. Only a pickle holds today's expression."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Mask._unpickle, (_PICKLE_VERSION, self._label(), *for_pickling(trace_mask(self)))

    def __copy__(self) -> Mask:
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    def __deepcopy__(self, memo: dict[int, Any]) -> Mask:
        duplicate = memo[id(self)] = object.__new__(type(self))
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        return duplicate


@trust
class Rule(MaskValue):
    """A function of `_rules`, with the arguments that it takes before the four indices."""

    def __init__(self, rule: Callable[..., Any], *arguments: Any) -> None:
        self._rule = rule
        self._arguments = arguments

    def __call__(self, b: Any, h: Any, p: Any, j: Any) -> Any:
        return self._rule(*self._arguments, b, h, p, j)

    def __repr__(self) -> str:
        shown = [
            f"<array {tuple(value.shape)}>" if hasattr(value, "shape") else repr(value)
            for value in self._arguments
        ]
        return f"{self._rule.__name__}({', '.join(shown)})"


@trust
class _Plain(MaskValue):
    """A user's function, or a mask that has been through a pickle."""

    def __init__(self, function: MaskFunction, name: str | None = None) -> None:
        self._function = function
        self._name = name

    def __call__(self, b: Any, h: Any, p: Any, j: Any) -> Any:
        return self._function(b, h, p, j)

    def __repr__(self) -> str:
        name = getattr(self._function, "__name__", "function").strip("<>")
        return self._name or f"<{name}>"


@trust
class _Joined(MaskValue):
    """Its parts are flat, so that a mask joined up in a loop does not nest past Python's stack."""

    def __init__(self, needs_all: bool, first: Mask, second: Mask) -> None:
        self._needs_all = needs_all
        self._parts: tuple[Mask, ...] = (*self._parts_of(first), *self._parts_of(second))

    def _parts_of(self, mask: Mask) -> tuple[Mask, ...]:
        if isinstance(mask, _Joined) and mask._needs_all == self._needs_all:
            return mask._parts
        return (mask,)

    def __call__(self, b: Any, h: Any, p: Any, j: Any) -> Any:
        seen = self._parts[0](b, h, p, j)
        for part in self._parts[1:]:
            seen = seen & part(b, h, p, j) if self._needs_all else seen | part(b, h, p, j)
        return seen

    def __repr__(self) -> str:
        return (" & " if self._needs_all else " | ").join(part._label() for part in self._parts)

    def _label(self) -> str:
        return f"({self!r})"


@trust
class _Inverted(MaskValue):
    def __init__(self, mask: Mask) -> None:
        self._mask = mask

    def __call__(self, b: Any, h: Any, p: Any, j: Any) -> Any:
        # ~ would turn a Python bool into an integer.
        return self._mask(b, h, p, j) ^ True

    def __repr__(self) -> str:
        return f"~{self._mask._label()}"


def with_functions_changed(mask: Any, change: Callable[[Any], MaskFunction]) -> Any:
    """The same mask or function, with `change` applied to each part that its user wrote."""
    if isinstance(mask, _Joined):
        parts = [_operand("&", with_functions_changed(part, change)) for part in mask._parts]
        return functools.reduce(functools.partial(_Joined, mask._needs_all), parts)
    if isinstance(mask, _Inverted):
        return ~_operand("~", with_functions_changed(mask._mask, change))
    if isinstance(mask, _Plain):
        return with_functions_changed(mask._function, change)
    is_own = isinstance(mask, Traced) or type(mask).__module__.partition(".")[0] == "rapt"
    return mask if is_own else change(mask)


def _operand(operator: str, other: MaskFunction) -> Mask:
    if isinstance(other, Mask):
        return other
    if callable(other):
        return _Plain(other)
    expected = "a mask or a mask function. rapt.masks.from_dense makes one of an array"
    raise wrong_type(f"the other side of {operator}", other, expected)
