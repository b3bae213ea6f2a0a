"""ONNX models of one operator, serialised here so that timing needs no `onnx` package.

The keyword names below are those of the fields in `onnx.proto`.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from rapt._cli.bench.dtypes import Array

STANDARD_DOMAIN = ""
MICROSOFT_DOMAIN = "com.microsoft"

_IR_VERSION = 10
_OPSETS = {STANDARD_DOMAIN: 23, MICROSOFT_DOMAIN: 1}  # The first that have the attention operators.
_ELEMENT_TYPES = {"float32": 1, "int32": 6}
_INT_ATTRIBUTE = 2

_FIELD_NUMBERS = {
    "Model": {"ir_version": 1, "graph": 7, "opset_import": 8},
    "OperatorSetId": {"domain": 1, "version": 2},
    "Graph": {"node": 1, "name": 2, "input": 11, "output": 12},
    "Node": {"input": 1, "output": 2, "op_type": 4, "attribute": 5, "domain": 7},
    "Attribute": {"name": 1, "i": 3, "type": 20},
    "ValueInfo": {"name": 1, "type": 2},
    "Type": {"tensor_type": 1},
    "Tensor": {"elem_type": 1, "shape": 2},
    "TensorShape": {"dim": 1},
    "Dimension": {"dim_value": 1},
}


@dataclass(frozen=True)
class Node:
    """An operator with the arrays that it reads and writes, in the order of its schema."""

    domain: str
    operator: str
    attributes: Mapping[str, int]
    inputs: Mapping[str, Array | None]  # None skips an optional input.
    outputs: Mapping[str, Array]

    @property
    def given_inputs(self) -> dict[str, Array]:
        return {name: array for name, array in self.inputs.items() if array is not None}


def serialise(node: Node) -> bytes:
    """A model that consists of this node."""
    attributes = [
        _message("Attribute", name=name, i=value, type=_INT_ATTRIBUTE)
        for name, value in node.attributes.items()
    ]
    graph = _message(
        "Graph",
        name=node.operator,
        node=_message(
            "Node",
            domain=node.domain,
            op_type=node.operator,
            attribute=attributes,
            input=[b"" if array is None else name.encode() for name, array in node.inputs.items()],
            output=[name.encode() for name in node.outputs],
        ),
        input=[_value_info(name, array) for name, array in node.given_inputs.items()],
        output=[_value_info(name, array) for name, array in node.outputs.items()],
    )
    opset = _message("OperatorSetId", domain=node.domain, version=_OPSETS[node.domain])
    return _message("Model", ir_version=_IR_VERSION, graph=graph, opset_import=opset)


def _value_info(name: str, array: Array) -> bytes:
    sizes = [_message("Dimension", dim_value=size) for size in array.shape]
    shape = _message("TensorShape", dim=sizes)
    tensor = _message("Tensor", elem_type=_ELEMENT_TYPES[array.dtype.name], shape=shape)
    return _message("ValueInfo", name=name, type=_message("Type", tensor_type=tensor))


def _message(kind: str, /, **fields: int | str | bytes | list[bytes]) -> bytes:
    """A Protocol Buffers message. A list is a repeated field."""
    return b"".join(
        _field(_FIELD_NUMBERS[kind][name], item)
        for name, value in fields.items()
        for item in (value if isinstance(value, list) else [value])
    )


def _field(number: int, value: int | str | bytes) -> bytes:
    # The key's low three bits say what follows: 0 for an integer, 2 for a length and its bytes.
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    payload = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(payload)) + payload


def _varint(value: int) -> bytes:
    """Seven bits to a byte, lowest first; the top bit says that more follow."""
    rest, low = divmod(value, 128)
    return bytes([low | 128]) + _varint(rest) if rest else bytes([low])
