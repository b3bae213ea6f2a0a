"""The private operators' signatures, and a call as their arguments."""

from collections.abc import Sequence
from typing import Any

import torch

from rapt._call import Call

# The operators of both passes end with these fields of a Call. Any tensor may have a gradient as
# far as the schema goes, those of a list included.
CALL = {
    "q": "Tensor",
    "k": "Tensor",
    "v": "Tensor",
    "offsets": "Tensor[]",
    "layout": "str",
    "causal": "bool",
    "window": "SymInt[]?",
    "q_start": "Tensor?",
    "key_mask": "Tensor?",
    "mask": "Tensor?",
    "bias": "Tensor[]",
    "scale": "float?",
    "softcap": "float?",
    "alibi": "Tensor?",
    "sinks": "Tensor?",
    "dropout": "float",
    "seed": "Tensor?",
    "backend": "str?",
    "mask_is_blocks": "bool",
    "mask_text": "str?",
    "mask_sizes": "SymInt[]?",
    "mask_tables": "Tensor[]",
    "score_text": "str?",
    "score_tables": "Tensor[]",
}
_PARAMETERS = ", ".join(f"{kind} {name}" for name, kind in CALL.items())

LIBRARY: Any = torch.library.Library("rapt", "DEF")  # type: ignore[no-untyped-call]
LIBRARY.define(
    f"forward(ScalarType out_type, {_PARAMETERS})"
    " -> (Tensor out, Tensor lse, Tensor statistics, Tensor ran_on)"
)
# `wanted` has a flag for each of Call.arrays(). The result holds those gradients alone.
LIBRARY.define(
    "backward(Tensor out, Tensor statistics, Tensor ran_on, Tensor grad_out, Tensor? grad_lse,"
    f" bool[] wanted, {_PARAMETERS}) -> Tensor[]"
)
# A copy that a compiler cannot see through, and so cannot leave out.
LIBRARY.define("snapshot(Tensor array) -> Tensor")
FORWARD = torch.ops.rapt.forward.default
BACKWARD = torch.ops.rapt.backward.default
SNAPSHOT = torch.ops.rapt.snapshot.default


def to_arguments(call: Call) -> list[Any]:
    return [getattr(call, name) for name in CALL]


def to_call(arguments: Sequence[Any]) -> Call:
    """The call with which an operator's arguments end."""
    return Call(**dict(zip(CALL, arguments[-len(CALL) :], strict=True)))
