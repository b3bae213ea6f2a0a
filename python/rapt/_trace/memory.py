"""What stands for a tensor's memory, so that a change in place reaches every alias."""

from collections.abc import Callable

from rapt._errors import UnsupportedError
from rapt._trace.arithmetic import detach, with_gradient_of
from rapt._trace.value import Value
from rapt._trace.writes import with_part


class Cell:
    """Memory that the function has made."""

    __slots__ = ("value",)

    def __init__(self, value: Value) -> None:
        self.value = value

    def put(self, value: Value) -> None:
        self.value = value


class Captured(Cell):
    """An array's own memory, which every position shares."""

    __slots__ = ()

    def put(self, value: Value) -> None:
        raise UnsupportedError(
            "a traced value is written in place to an array that was not computed from one; "
            "expected a new value, as in x = x + y"
        )


class View(Cell):
    """The part of another cell that `select` picks. No gradient passes a detached one."""

    __slots__ = ("_base", "_is_detached", "_part", "_select", "_whole")

    def __init__(
        self, base: Cell, select: Callable[[Value], Value], part: Value, is_detached: bool = False
    ) -> None:
        self._base, self._select, self._is_detached = base, select, is_detached
        self._whole, self._part = base.value, detach(part) if is_detached else part

    @property
    def value(self) -> Value:  # type: ignore[override]
        whole = self._base.value
        if whole is not self._whole:
            self._check()
            part = self._select(whole)
            self._part = with_gradient_of(self._part, part) if self._is_detached else part
            self._whole = whole
        return self._part

    def put(self, value: Value) -> None:
        self._check()
        whole = self._base.value
        changed = with_part(whole, self._select, value)
        self._base.put(with_gradient_of(whole, changed) if self._is_detached else changed)
        self._whole, self._part = self._base.value, value

    def _check(self) -> None:
        """This is called before a view follows a change of its base, or the base one of it."""


class ViewOrCopy(View):
    """PyTorch's choice between the two follows from strides, which a traced value lacks."""

    __slots__ = ()

    def _check(self) -> None:
        raise UnsupportedError(
            "a value is changed in place that may share memory with another, after reshape, "
            "flatten or contiguous; expected view, or a clone"
        )
