"""The private operators' signatures, and a call as their arguments."""

from collections.abc import Sequence
from typing import Any

import torch

from rapt._arrays.torch.library import LIBRARY, READS_ON_HOST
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

# Each operator of a Call has a twin of this name, for the calls that `reads_on_host` picks out.
TWIN = "_over_blocks"
for _suffix, _tags in (("", ()), (TWIN, READS_ON_HOST)):
    LIBRARY.define(
        f"forward{_suffix}(ScalarType out_type, {_PARAMETERS})"
        " -> (Tensor out, Tensor lse, Tensor statistics, Tensor ran_on)",
        tags=_tags,
    )
    # `wanted` has a flag for each of Call.arrays(). The result holds those gradients alone.
    LIBRARY.define(
        f"backward{_suffix}(Tensor out, Tensor statistics, Tensor ran_on, Tensor grad_out,"
        f" Tensor? grad_lse, bool[] wanted, {_PARAMETERS}) -> Tensor[]",
        tags=_tags,
    )
FORWARD = torch.ops.rapt.forward.default
BACKWARD = torch.ops.rapt.backward.default
_FORWARD_TWIN = torch.ops.rapt.forward_over_blocks.default
_BACKWARD_TWIN = torch.ops.rapt.backward_over_blocks.default


def reads_on_host(call: Call) -> bool:
    """Whether it is a call on a GPU whose block mask the host must look into."""
    return bool(call.mask_is_blocks and call.q.is_cuda)


def forward_for(call: Call) -> Any:
    return _FORWARD_TWIN if reads_on_host(call) else FORWARD


def backward_for(call: Call) -> Any:
    return _BACKWARD_TWIN if reads_on_host(call) else BACKWARD


def to_arguments(call: Call) -> list[Any]:
    return [getattr(call, name) for name in CALL]


def to_call(arguments: Sequence[Any]) -> Call:
    """The call with which an operator's arguments end."""
    return Call(**dict(zip(CALL, arguments[-len(CALL) :], strict=True)))
