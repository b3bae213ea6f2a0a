"""Traces a function under torch.compile, where it may be a closure that exists only in Dynamo.

Dynamo itself runs the function on placeholder tensors, as the body of a higher-order operator. That
gives a small graph whose inputs are all that the function captures. Replaying the graph on
stand-ins gives the expression, which is a constant of the compiled code. The operator's result is
the tables, and it leaves nothing of the body in the graph that is finally compiled.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from rapt._arrays.torch import internals
from rapt._errors import Error
from rapt._trace import eager
from rapt._trace.torch import replay, watch
from rapt._trace.traced import Traced

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
_allow_in_graph: Decorator = torch.compiler.allow_in_graph
_assume_constant_result: Decorator = torch.compiler.assume_constant_result
_disable: Decorator = torch.compiler.disable

trace_eagerly = _disable(eager.trace)


class _ScalarIndices(TorchFunctionMode):
    """PyTorch asks a 0-d index for its value. A placeholder has none, and only shapes matter."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.__getitem__ and replay.has_scalar_tensor(args[1]):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            return args[0][tuple(0 if replay.has_scalar_tensor(at) else at for at in index)].clone()
        return function(*args, **(kwargs or {}))


class _Compiling(threading.local):
    """What passes between the functions below, which Dynamo calls while it compiles a body."""

    def __init__(self) -> None:
        self.modes: list[ExitStack] = []
        self.unchecked = ExitStack()
        self.text = ""
        self.table_count = 0
        self.is_refused = False


_compiling = _Compiling()


@_assume_constant_result
def _before_body() -> bool:
    """Dynamo's search for aliases fails on the tensors of grad and jvp, and no body is kept."""
    if is_transforming := internals.is_transforming():
        internals.skip_alias_check(_compiling.unchecked)
        internals.after_compiling(_compiling.unchecked.close)
    return is_transforming  # Dynamo stores a constant for each such function.


@_allow_in_graph
def _open(is_mask: bool, device: Any) -> tuple[torch.Tensor, ...]:
    """The placeholders. Their mode is entered here, since a body may not enter one itself."""
    _compiling.unchecked.close()  # Dynamo has read its settings for this body.
    mode = ExitStack()
    mode.enter_context(_ScalarIndices())
    if internals.node_being_traced() is None:
        # Some versions of PyTorch run the finished body, outside fake mode, to look for aliases.
        mode.enter_context(internals.compilers_fake_mode())
    _compiling.modes.append(mode)
    internals.after_compiling(_close_modes)
    place = device or "cpu"
    indices = tuple(torch.zeros((), dtype=torch.int64, device=place) for _ in range(4))
    # Dynamo keeps an autograd function's backward only if an input needs it.
    score = torch.zeros((), dtype=torch.float32, device=place, requires_grad=True)
    # A leaf could not be changed in place.
    return indices if is_mask else (score.clone(), *indices)


def _close_modes() -> None:
    while _compiling.modes:
        _compiling.modes.pop().close()


def _as_tensor(table: Any) -> Any:
    """Dynamo has turned the user's arrays into tensors. These are the tracer's own."""
    if not isinstance(table, np.ndarray):
        return table
    return torch.tensor(table.tolist(), dtype=getattr(torch, table.dtype.name), device="cpu")


def _replay(seal: torch.fx.Node, inputs: Sequence[Any] | None) -> Traced:
    _, name, is_mask, device = seal.args
    tape = watch.new_tape(bool(is_mask), device)
    try:
        returned = replay.Replay(tape, _open, eager.stand_ins(tape)).answer(seal, inputs)
        traced = eager.finish(tape, returned)
    except Error as error:
        error.args = (f"{name} cannot be traced: {error}",)
        raise
    return Traced(traced.text, tuple(_as_tensor(table) for table in traced.tables))


@_allow_in_graph
def _seal(answer: Any, name: str, is_mask: bool, device: Any) -> tuple[torch.Tensor, ...]:
    """Stands for the tables, after one more tensor, since a body must return something."""
    _compiling.modes.pop().close()
    node = internals.node_being_traced()
    if node is None:
        return tuple(torch.empty(0) for _ in range(1 + _compiling.table_count))
    traced = _replay(node, None)
    _compiling.text, _compiling.table_count = traced.text, len(traced.tables)
    return torch.empty(0), *(
        x.new_empty_strided(x.shape, x.stride(), requires_grad=x.requires_grad)
        for x in traced.tables
    )


@_assume_constant_result
def _sealed_text() -> str:
    text, _compiling.text = _compiling.text, ""
    return text


def _tables_of(body: Any, inputs: Sequence[Any]) -> tuple[torch.Tensor, ...]:
    if not isinstance(body, torch.fx.GraphModule):
        _compiling.text = ""
        return ()
    seal = next(node for node in body.graph.nodes if node.target is _seal)
    return torch.empty(0), *_replay(seal, inputs).tables


_TABLES_OF = internals.SubgraphOperator("rapt_tables_of", _disable(_tables_of))


def trace(
    function: Callable[..., Any], name: str, is_mask: bool, in_float64: bool, device: Any
) -> Traced:
    def body() -> Any:
        arguments = eager.as_seen(_open(is_mask, device), in_float64)
        return _seal(function(*arguments), name, is_mask, device)

    if torch.compiler.is_dynamo_compiling():
        _before_body()
        tables = _TABLES_OF(body, *internals.NO_OPERANDS)
        # After a graph break in the body there is no text, and the function is traced eagerly.
        text = _sealed_text()
        if text:
            return Traced(text, tuple(tables[1:]))
    traced: Traced = trace_eagerly(function, name, is_mask, in_float64, device)
    return traced


@_allow_in_graph
def _judge(answer: Any, name: str, is_mask: bool, device: Any) -> tuple[torch.Tensor]:
    """Takes the place of `_seal` in a body that is only being tried."""
    _compiling.modes.pop().close()
    if (node := internals.node_being_traced()) is not None:
        try:
            _replay(node, None)
        except Error:
            _compiling.is_refused = True
    return (torch.empty(0),)


@_assume_constant_result
def _was_refused() -> bool:
    is_refused, _compiling.is_refused = _compiling.is_refused, False
    return is_refused


_TRY = internals.SubgraphOperator("rapt_try", lambda _body, _inputs: (torch.empty(0),))


def can_trace(function: Callable[..., Any], is_mask: bool, in_float64: bool, device: Any) -> bool:
    """Code that Dynamo is tracing asks this first, since it cannot catch the error of `trace`."""

    def body() -> Any:
        arguments = eager.as_seen(_open(is_mask, device), in_float64)
        return _judge(function(*arguments), "", is_mask, device)

    _before_body()
    _TRY(body, *internals.NO_OPERANDS)
    return not _was_refused()
