"""The stand-in of a program that has imported PyTorch. It is a tensor, though it has no memory.

An operation that Rapt has a rule for is traced by it. Any other is handed to PyTorch, whose
dispatcher and decompositions take it apart until they reach operators that do have rules.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from rapt._arrays.torch import internals
from rapt._errors import Error, UnsupportedError
from rapt._trace import dtypes, names
from rapt._trace.memory import Cell, View
from rapt._trace.refusals import NoRuleError, unknown
from rapt._trace.stand_in import StandIn, cell_of, method, operate
from rapt._trace.tape import Tape
from rapt._trace.value import Value, has_rule, rule_for, tape_of

FROM_LISTS = frozenset({"as_tensor", "asarray", "tensor"})
RANDOM = "it draws random numbers; expected them in a tensor made beforehand"
_CPU = torch.device("cpu")
_TYPES = {name: dtypes.public(name) for name in dtypes.CATEGORY}
# A stand-in would answer these for the contiguous tensor that it passes for.
_ABOUT_MEMORY = frozenset(
    {"as_strided", "data_ptr", "is_set_to", "storage", "storage_offset", "stride", "set_"}
    | {"as_strided_", "as_strided_scatter", "dlpack", "resize_", "set", "untyped_storage"}
)
# An operator that nothing defines decomposes into a primitive, and that into the operator again.
_MOST_NESTED = 6


class TensorStandIn(StandIn, torch.Tensor):  # type: ignore[misc, override]
    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size(self._cell.value.shape)

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        """A decomposition makes its constants here, and the host has to read those."""
        tape = self._cell.value.tape
        return _CPU if tape.device is None or tape.decomposing else torch.device(tape.device)

    @property
    def is_cuda(self) -> bool:  # type: ignore[override]
        return self.device.type == "cuda"

    @property
    def is_cpu(self) -> bool:  # type: ignore[override]
        return self.device.type == "cpu"

    def _without_rule(self, error: NoRuleError, name: str, args: Any, kwargs: Any) -> Any:
        if not hasattr(torch.Tensor, name):
            raise error
        return _decompose(self._cell.value.tape, name, getattr(torch.Tensor, name), args, kwargs)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = names.of_torch(function), kwargs or {}
        if name is None:
            return rule_for("torch.user_defined")(function, args, kwargs)
        tape = tape_of(args, kwargs)
        try:
            return operate(tape, "setitem_" if name == "setitem" else name, args, kwargs)
        except NoRuleError:
            if name in _ABOUT_MEMORY:
                raise
        return _decompose(tape, name, function, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = names.of_torch(operator), kwargs or {}
        tape = tape_of(args, kwargs)
        if torch.Tag.nondeterministic_seeded in operator.tags:
            raise UnsupportedError(RANDOM)
        if name is not None:
            with contextlib.suppress(NoRuleError):
                known_as = f"aten.{name}" if has_rule(f"aten.{name}") else name
                return operate(tape, known_as, args, kwargs)
        definition = internals.decomposition_of(operator)
        if definition is None or tape.decomposing.count(str(operator)) >= _MOST_NESTED:
            raise unknown(name or str(operator))
        return _decompose(tape, str(operator), definition, args, kwargs)


# PyTorch's own methods would take longer to reach the same rules, and refuse NumPy's types.
for _name in dir(torch.Tensor):
    if has_rule(names.of_method(_name).removesuffix("_")) and not hasattr(StandIn, _name):
        setattr(TensorStandIn, _name, method(_name))


def is_from_list(function: Any, args: Sequence[Any]) -> bool:
    """Whether the call makes a tensor of a list that holds stand-ins."""
    return (
        getattr(function, "__name__", None) in FROM_LISTS
        and isinstance(args[0] if args else None, (list, tuple))
        and any(isinstance(leaf, StandIn) for leaf in internals.tree_leaves(args[0]))
    )


def stand_in(cell: Cell) -> TensorStandIn:
    value = cell.value
    tensor: TensorStandIn = internals.tensor_without_memory(
        TensorStandIn, value.shape, dtype=_TYPES[value.type_name], device=_CPU
    )
    tensor._cell = cell
    return tensor


def captured(tape: Tape, x: Any) -> Any:
    """A stand-in for a tensor of any kind. All else stays."""
    is_real = isinstance(x, torch.Tensor) and not isinstance(x, StandIn)
    return stand_in(cell_of(tape, x)) if is_real else x


def _with_plain_sizes(x: Value) -> Value:
    return Value.of(x.tape, x.type_name, tuple(int(size) for size in x.shape), x.node_at)


def _operand(tape: Tape, x: Any) -> Any:
    """A new tensor over the same cell, which shows PyTorch the shape that the cell has now."""
    if not isinstance(x, torch.Tensor):
        return x
    cell = cell_of(tape, x)
    if not all(type(size) is int for size in cell.value.shape):
        cell = View(cell, _with_plain_sizes, _with_plain_sizes(cell.value))
    return stand_in(cell)


def _decompose(
    tape: Tape, name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Any
) -> Any:
    def run(args: Sequence[Any], kwargs: Any) -> Any:
        tape.decomposing.append(name)
        try:
            return internals.tree_map(lambda x: captured(tape, x), function(*args, **kwargs))
        finally:
            tape.decomposing.pop()

    if tape.decomposing:
        return run(args, kwargs)
    operands = internals.tree_map(lambda x: _operand(tape, x), (tuple(args), kwargs))
    try:
        with internals.plain_dispatch():
            return run(*operands)
    except NoRuleError:
        raise unknown(name) from None
    except (Error, ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError) as error:
        reason = str(error).partition("\n")[0]
        raise UnsupportedError(f"PyTorch's definition of {name} fails: {reason}") from error
