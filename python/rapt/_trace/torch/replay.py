"""Runs a graph that Dynamo recorded on stand-ins."""

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from rapt._arrays.torch import internals, library
from rapt._errors import Error
from rapt._trace.memory import Captured
from rapt._trace.stand_in import StandIn, shown
from rapt._trace.tape import Tape
from rapt._trace.torch import custom, evaluate
from rapt._trace.torch.stand_in import TensorStandIn, is_from_list
from rapt._trace.traced import Traced, splice
from rapt._trace.value import read_of, read_symbol

_NUMBERS = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)


def _holds_traced(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return any(_holds_traced(item) for item in value)
    return isinstance(value, StandIn)


def has_scalar_tensor(index: Any) -> bool:
    if isinstance(index, tuple):
        return any(has_scalar_tensor(item) for item in index)
    return isinstance(index, torch.Tensor) and index.ndim == 0


def _placeholders(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def _origin(node: Node) -> Any:
    """A NumPy table is made a tensor anew for each of its reads."""
    is_same = node.target in (torch.as_tensor, library.SNAPSHOT) and len(node.args) == 1
    source = node.args[0] if is_same and not node.kwargs else None
    return _origin(source) if isinstance(source, Node) else node


def _users_line(node: Node) -> str:
    frames = re.findall(r'File "(.+)", line (\d+).*\n\s*(.*)', node.stack_trace or "")
    outside = [frame for frame in frames if not re.search(r"[/\\](rapt|torch)[/\\]", frame[0])]
    return '\n  File "{}", line {}\n    {}'.format(*outside[-1]) if outside else ""


class Replay:
    """A replay's tables follow from the graph alone, so every replay finds the same ones.

    The graph's call of `start` is answered with `arguments`.
    """

    def __init__(self, tape: Tape, start: Any, arguments: Sequence[StandIn]) -> None:
        self._tape = tape
        self._start = start
        self._arguments = arguments
        self._is_running = False
        self._values: dict[Node, Any] = {}

    def answer(self, end: Node, inputs: Sequence[Any] | None) -> Any:
        """The first argument of `end`. Without inputs, Dynamo's example values serve."""
        self._is_running = inputs is not None
        if inputs is None:
            inputs = [internals.example_of(node) for node in _placeholders(end.graph)]
        self._run_until(end, inputs)
        return map_arg(end.args[0], self._operand)

    def _run_until(self, end: Node, inputs: Sequence[Any]) -> None:
        self._values.update(zip(_placeholders(end.graph), inputs, strict=True))
        for node in end.graph.nodes:
            if node is end:
                return
            if node.op != "placeholder":
                self._values[node] = self._value_of(node)

    def _call_graph(self, module: GraphModule, inputs: Sequence[Any]) -> Any:
        *_, output = module.graph.nodes
        self._run_until(output, inputs)
        return map_arg(output.args[0], self._values.__getitem__)

    def _operand(self, node: Node) -> Any:
        """A number that is a node, and not a literal, may change from call to call."""
        value = self._values[node]
        if isinstance(value, StandIn) or not isinstance(value, (torch.Tensor, *_NUMBERS)):
            return value
        if isinstance(value, torch.Tensor):
            read = read_of(self._tape, value, identity=_origin(node))
        else:
            read = read_symbol(self._tape, value, identity=node)
        return self._tape.stand_in(Captured(read))

    def _is_on_stand_ins(self, node: Node) -> bool:
        if any(_holds_traced(self._values[source]) for source in node.all_input_nodes):
            return True
        # A captured 0-d index has no value to give either, while the graph is being compiled.
        return node.target is operator.getitem and has_scalar_tensor(
            map_arg(node.args[1], self._values.__getitem__)
        )

    def _value_of(self, node: Node) -> Any:
        if node.op == "get_attr":
            return internals.attribute_of(node)
        if node.target is self._start:
            return self._arguments
        if not self._is_on_stand_ins(node):
            if not self._is_running and internals.example_of(node) is not None:
                return internals.example_of(node)
            return _call(node, node.target, self._values.__getitem__)
        if node.target is internals.apply_traced_autograd_function:
            return self._apply_function(node)
        if node.target is evaluate.EVALUATE:
            return self._splice(*node.args)
        try:
            target = internals.without_numpy_wrapper(node.target)
            return _call(node, target, self._operand)
        except Error as error:
            error.args = (f"{error}{_users_line(node)}",)
            raise

    def _splice(self, text: Any, tables: Any, arguments: Any) -> Any:
        arrays = tuple(self._values[node] for node in tables)
        identities = [_origin(node) for node in tables]
        operands = map_arg(arguments, self._operand)
        return shown(splice(Traced(text, arrays), operands, identities))

    def _apply_function(self, node: Node) -> Any:
        operands: Any = map_arg(node.args, self._operand)
        forward, backward, *inputs = operands
        context = internals.context_operands(node)
        outputs: Any = None
        saved: Sequence[Any] = ()

        def run_forward() -> Any:
            nonlocal outputs, saved
            outputs, saved = self._call_graph(forward, [*context, *inputs])
            return (
                outputs[0] if isinstance(outputs, (tuple, list)) and len(outputs) == 1 else outputs
            )

        def run_backward(gradient: StandIn, unpack: Callable[[Any], Any]) -> Sequence[Any]:
            if node.kwargs.get("non_differentiable_idx"):
                return [None] * len(inputs)
            operands = [*context, gradient, *map(unpack, saved)]
            gradients: Sequence[Any] = self._call_graph(backward, operands)
            return gradients

        result = custom.apply_with_backward("a function", inputs, run_forward, run_backward)
        return (result,) if isinstance(outputs, (tuple, list)) and len(outputs) == 1 else result


def _call(node: Node, target: Any, operand: Callable[[Node], Any]) -> Any:
    args, kwargs = map_arg(node.args, operand), map_arg(node.kwargs, operand)
    if node.op == "call_method":
        return getattr(args[0], target)(*args[1:], **kwargs)
    if is_from_list(target, args):
        return TensorStandIn.__torch_function__(target, (), args, kwargs)
    return target(*args, **kwargs)
