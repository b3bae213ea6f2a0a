"""The stand-in on which a function is called. It acts as a small tensor, and records its uses."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from rapt._errors import ArgumentTypeError, UnsupportedError
from rapt._trace import dtypes, names, refusals
from rapt._trace.arithmetic import CONVERSIONS, detach, with_gradient_of
from rapt._trace.dtypes import CATEGORY
from rapt._trace.memory import Captured, Cell, View, ViewOrCopy
from rapt._trace.nodes import cast
from rapt._trace.refusals import NoRuleError, UntraceableError, unknown
from rapt._trace.tape import Tape
from rapt._trace.value import Holder, Value, call, has_rule, lift, read_at, rule_for

# The operations whose result may share the memory of their first argument. The first kind give that
# argument itself if they have nothing to do.
_IDLE = {"to", "type", "cpu", "cuda", "positive", "dropout", *CONVERSIONS}
_INDEXING = {"getitem", "select"}
_REARRANGING = {"detach", "squeeze", "swapaxes", "t", "transpose", "unsqueeze"}
_VIEWS_IF_POSSIBLE = {"contiguous", "flatten", "ravel", "reshape", "reshape_as"}
_SHARING = frozenset(
    _IDLE | _INDEXING | _REARRANGING | _VIEWS_IF_POSSIBLE
    | {"alias", "broadcast_to", "expand", "expand_as", "permute", "unbind", "view", "view_as"}
    | {"aten.as_strided", "aten.slice"}
)  # fmt: skip


def _is_unrecorded(tape: Tape) -> bool:
    return tape.is_recording is not None and not tape.is_recording()


def shown(result: Any) -> Any:
    """The result of an operation, in new memory, as the function sees it."""
    if type(result) is Value:
        tape = result.tape
        is_recorded = tape.is_recording is None or tape.is_recording()
        return tape.stand_in(Cell(result if is_recorded else detach(result)))
    if isinstance(result, tuple):
        items = [shown(item) for item in result]
        return type(result)(*items) if hasattr(result, "_fields") else tuple(items)
    return result


def cell_of(tape: Tape, x: Any) -> Cell:
    return x._cell if isinstance(x, StandIn) else Captured(lift(tape, x))


def _copies(index: Any) -> bool:
    """Indexing copies if it is by an array, a list or, as under vmap, a traced scalar."""
    if type(index) is tuple:
        return any(isinstance(item, (StandIn, Value, tuple)) for item in index)
    return isinstance(index, (StandIn, Value, tuple))


def _read(tape: Tape, array: Any, index: Any) -> Any:
    element = read_at(tape, array, index)
    return shown(call(tape, "getitem", (array, index)) if element is None else element)


def _shared(tape: Tape, name: str, first: Any, rest: Sequence[Any], kwargs: Any) -> Any:
    base = cell_of(tape, first)
    whole = lift(tape, base.value)
    rest = [lift(tape, x) for x in rest]
    result = call(tape, name, (whole, *rest), kwargs)
    if name in _IDLE:
        is_forced = kwargs.get("copy") or any(x is True for x in rest[2:])
        if result is not whole or is_forced:
            return shown(result)
        return first if isinstance(first, StandIn) else tape.stand_in(base)
    if name in _INDEXING and _copies(rest[-1] if rest else lift(tape, tuple(kwargs.values()))):
        return shown(result)

    def select(x: Value) -> Any:
        return call(tape, name, (x, *rest), kwargs)

    may_be_strided = whole.ndim > 1 or (whole.ndim == 1 and type(base) is not Cell)
    kind = ViewOrCopy if name in _VIEWS_IF_POSSIBLE and may_be_strided else View
    is_detached = name == "detach" or _is_unrecorded(tape)
    if isinstance(result, Value):
        return tape.stand_in(kind(base, select, result, is_detached))
    return tuple(
        tape.stand_in(kind(base, lambda x, n=n: select(x)[n], part, is_detached))  # type: ignore[misc]
        for n, part in enumerate(result)
    )


def _fits(new: Value, old: Value) -> bool:
    return CATEGORY[new.type_name] <= CATEGORY[old.type_name] and new.shape == old.shape


def _overwrite(tape: Tape, target: Any, new: Any) -> Any:
    cell = cell_of(tape, target)
    old = cell.value
    if not (isinstance(old, Value) and isinstance(new, Value) and _fits(new, old)):
        raise UnsupportedError(f"{new} is written in place to {old}; expected one that holds it")
    new = cast(new, old.type_name)
    cell.put(with_gradient_of(old, new) if _is_unrecorded(tape) else new)
    return target


def operate(tape: Tape, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An operation, by its rule, with all that it does to memory."""
    if "out" in kwargs or "inplace" in kwargs:
        kwargs = dict(kwargs)
        out, is_in_place = kwargs.pop("out", None), kwargs.pop("inplace", False)
        if is_in_place or out is not None:
            target = args[0] if is_in_place else out[0] if type(out) is tuple else out
            return _overwrite(tape, target, call(tape, name, args, kwargs))
    if name == "getitem" and _copies(args[1]):
        return _read(tape, *args)
    if name in _SHARING:
        first = args[0] if args else kwargs.get("input")
        return _shared(tape, name, first, args[1:], {k: kwargs[k] for k in kwargs if k != "input"})
    if name[-1] != "_" or not args:
        return shown(call(tape, name, args, kwargs))
    if name[:-1] not in _REARRANGING:
        return _overwrite(tape, args[0], call(tape, name[:-1], args, kwargs))
    if tape.decomposing or not isinstance(args[0], StandIn):
        raise unknown(name)  # PyTorch would go on to read the old shape.
    same: Any = args[0]
    same._cell = _shared(tape, name[:-1], same, args[1:], kwargs)._cell
    return same


def _unary(name: str) -> Callable[..., Any]:
    def method(self: StandIn, *others: Any) -> Any:
        value = self._cell.value
        return shown(call(value.tape, name, (value, *others)))

    return method


def _operator(name: str, is_reflected: bool = False) -> Callable[[StandIn, Any], Any]:
    function = rule_for(name)

    def method(self: StandIn, other: Any) -> Any:
        value = self._cell.value
        other = lift(value.tape, other)
        return shown(function(other, value) if is_reflected else function(value, other))

    return method


def _augmented(name: str) -> Callable[[StandIn, Any], Any]:
    def method(self: StandIn, other: Any) -> Any:
        old = self._cell.value
        new = call(old.tape, name, (old, other))
        # A Python number never changes, and a tensor cannot take a wider kind of value.
        return shown(new) if old.is_weak or not _fits(new, old) else _overwrite(old.tape, self, new)

    return method


def _arithmetic(name: str) -> tuple[Callable[..., Any], ...]:
    return _operator(name), _operator(name, True), _augmented(name)


def method(name: str) -> property:
    return property(lambda self: _Method(self, name))


def _attribute(name: str) -> property:
    return property(lambda self: operate(self._cell.value.tape, name, (self,), {}))


class StandIn(Holder):
    """Names that refer to one stand-in, and views of it, all see a change that is made to it."""

    __slots__ = ()
    _cell: Cell

    __add__, __radd__, __iadd__ = _arithmetic("add")
    __sub__, __rsub__, __isub__ = _arithmetic("sub")
    __mul__, __rmul__, __imul__ = _arithmetic("mul")
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic("div")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic("floor_divide")
    __mod__, __rmod__, __imod__ = _arithmetic("remainder")
    __pow__, __rpow__, __ipow__ = _arithmetic("pow")
    __and__, __rand__, __iand__ = _arithmetic("bitwise_and")
    __or__, __ror__, __ior__ = _arithmetic("bitwise_or")
    __xor__, __rxor__, __ixor__ = _arithmetic("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _arithmetic("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _arithmetic("bitwise_right_shift")
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __divmod__, __rdivmod__ = _operator("divmod"), _operator("divmod", True)
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")
    __neg__, __abs__, __invert__ = _unary("neg"), _unary("abs"), _unary("bitwise_not")
    __round__, __trunc__ = _unary("round"), _unary("trunc")
    __floor__, __ceil__ = _unary("floor"), _unary("ceil")
    T, data, real = _attribute("permute"), _attribute("detach"), _attribute("positive")

    __bool__ = refusals.as_bool
    __index__ = __hash__ = refusals.as_index
    __int__ = __float__ = __contains__ = item = tolist = refusals.as_number
    __array__ = numpy = refusals.as_array

    def __pos__(self) -> StandIn:
        return self

    def __getitem__(self, index: Any) -> Any:
        return operate(self._cell.value.tape, "getitem", (self, index), {})

    def __setitem__(self, index: Any, value: Any) -> None:
        tape = self._cell.value.tape
        if _copies(lift(tape, index)):
            operate(tape, "setitem_", (self, index, value), {})
        else:
            operate(tape, "copy_", (self[index], value), {})

    def read_from(self, array: Any, index: Any) -> Any:
        return _read(self._cell.value.tape, array, index)

    def __len__(self) -> int:
        if not self.ndim:
            raise UntraceableError(
                "a traced scalar is given to len, or in a list to torch.tensor; "
                "expected stack to join it with others"
            )
        return int(self._cell.value.shape[0])

    def __iter__(self) -> Iterator[Any]:
        if not self.ndim:
            raise ArgumentTypeError("a traced scalar is iterated over; expected a vector")
        return (self[at] for at in range(len(self)))

    def __repr__(self) -> str:
        return repr(self._cell.value)

    def __format__(self, _: str) -> str:
        return repr(self)

    @property
    def ndim(self) -> int:
        return len(self._cell.value.shape)

    @property
    def dtype(self) -> Any:
        return dtypes.public(self._cell.value.type_name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if not has_rule(names.of_method(name).removesuffix("_")):
            raise unknown(name)
        return _Method(self, name)

    def _without_rule(self, error: NoRuleError, name: str, args: Any, kwargs: Any) -> Any:
        """A method has been called that Rapt's own rules do not cover."""
        raise error

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if method != "__call__":
            raise unknown(f"{ufunc.__name__}.{method}")
        return operate(self._cell.value.tape, names.of_numpy(ufunc), args, kwargs)

    def __array_function__(self, function: Any, _types: Any, args: Any, kwargs: Any) -> Any:
        name = names.of_numpy(function)
        if len(args) > (most := names.ORDERED_ALIKE.get(name, len(args))):
            raise UnsupportedError(
                f"{function.__name__} is given {len(args)} arguments by position; "
                f"expected keywords after the {'first' if most == 1 else 'second'}"
            )
        return operate(self._cell.value.tape, name, args, kwargs)


class PlainStandIn(StandIn):
    """The stand-in of a program that has not imported PyTorch."""

    __slots__ = ("_cell",)
    device = "cpu"

    def __init__(self, cell: Cell) -> None:
        self._cell = cell

    @property
    def shape(self) -> tuple[int, ...]:
        return self._cell.value.shape


class _Method:
    __slots__ = ("_name", "_owner")

    def __init__(self, owner: StandIn, name: str) -> None:
        self._owner, self._name = owner, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        owner = self._owner
        args = (owner, *args)
        try:
            return operate(owner._cell.value.tape, names.of_method(self._name), args, kwargs)
        except NoRuleError as error:
            return owner._without_rule(error, self._name, args, kwargs)

    def __eq__(self, _: object) -> NoReturn:
        """NumPy's `size` is a number. Compared with one, a method would give a constant."""
        raise ArgumentTypeError(
            f"{self._name} is a method, as in PyTorch, and is compared; expected a call of it"
        )
