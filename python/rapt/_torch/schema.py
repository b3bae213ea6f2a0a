"""The private operators' signatures, and a call as their arguments.

Every operator is `name(inputs..., Tensor[] arrays, str keys, *, scalars...) -> Tensor[]`. `arrays`
has the call's other arrays, and `keys` has a word for each, so an option that a call leaves out
costs it nothing. After a `#`, it ends with `REVISION`.
"""

import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from rapt._arrays import check_kind, is_array
from rapt._arrays.torch import inputs, internals
from rapt._arrays.torch.kind import TORCH
from rapt._arrays.torch.library import LIBRARY, READS_ON_HOST
from rapt._calls import ATTEND, Call, Operation
from rapt._calls.operations import OPERATIONS, axes_of
from rapt._calls.parameters import LISTS, OF_ONE_KIND, PARAMETERS, READ_ON_HOST, is_list, name_of
from rapt._errors import wrong_type

# An operator that can take a block mask has a twin of this name, for the calls on a GPU that have
# an array which the host must read.
TWIN = "_over_blocks"
# One that can write token scales has a twin of this name, which declares that `arrays` change.
WRITING_TWIN = "_and_scales"
# A flag of every operator, by which a graph tells the autograd kernel to look for tangents.
MAY_BE_DUAL = "_may_be_dual"
# The compiler's disk cache knows a graph by its calls alone, yet the code that it holds depends on
# the operators' signatures, shapes and derivatives. So each call names the source of those, or an
# upgraded Rapt would be handed the code of an earlier one.
_PACKAGE = Path(__file__).parents[1]
_SOURCES = sorted([*_PACKAGE.glob("_calls/*.py"), *_PACKAGE.glob("_torch/*.py")])
REVISION = f"{zlib.crc32(b''.join(map(Path.read_bytes, _SOURCES))):08x}"


class Operator:
    """`extra` has the types of the scalars that it takes beside its operation's."""

    def __init__(
        self, name: str, operation: Operation, required: Sequence[str], extra: Mapping[str, str]
    ) -> None:
        self.operation, self.inputs = operation, tuple(required)
        parameters = [f"{_tensor_type(operation, key)} {key}" for key in required]
        parameters += ["Tensor[] arrays", "str keys", "*"]
        scalars = {**{key: PARAMETERS[key].scalar for key in operation.options}, **extra}
        scalars[MAY_BE_DUAL] = "bool"
        parameters += [f"{kind}? {key}=None" for key, kind in scalars.items() if kind]
        signature = f"({', '.join(parameters)}) -> {operation.returns}"
        self.names = [name, name + TWIN] if "mask" in operation.keys else [name]
        # On ROCm every call gets the "torch" back end, whose waits no CUDA graph can hold.
        always = () if torch.version.hip is None else READS_ON_HOST
        for each, tags in zip(self.names, (always, READS_ON_HOST), strict=False):
            LIBRARY.define(each + signature, tags=tags)
        if operation.finds:
            self.names.append(name + WRITING_TWIN)
            writing = signature.replace("[] arrays", "(c!)[] arrays")
            LIBRARY.define(self.names[1] + writing, tags=always)
        self.overloads = [getattr(torch.ops.rapt, each).default for each in self.names]

    def __call__(self, call: Call) -> Any:
        """The call is a normalised one."""
        required = [_as_tensors(call, key) for key in self.inputs]
        keys, arrays, scalars = split(call, self.inputs)
        if internals.in_forward_mode():
            scalars[MAY_BE_DUAL] = True
        has_twin = any(key in READ_ON_HOST for key in keys) and call["q"].is_cuda
        if self.operation.finds:
            has_twin = any(self.operation.writes_scales(key, call[key]) for key in keys)
        overload = self.overloads[1 if has_twin else 0]
        arguments = arrays, f"{' '.join(keys)}#{REVISION}"
        if torch.compiler.is_dynamo_compiling():
            return overload(*required, *arguments, **scalars)
        # Dynamo leaves a function alone if it is given a dual or a transformed tensor. It would
        # still try to compile the kernels, which get plain ones.
        callback = internals.swap_dynamo_callback(None)
        try:
            return overload(*required, *arguments, **scalars)
        finally:
            internals.swap_dynamo_callback(callback)

    def call_of(self, arguments: Sequence[Any], scalars: Mapping[str, Any]) -> Call:
        *required, arrays, keys = arguments
        call = dict(zip(self.inputs, required, strict=True))
        call.update((key, value) for key, value in scalars.items() if value is not None)
        call.pop(MAY_BE_DUAL, None)
        return join(call, keys.partition("#")[0].split(), arrays)


def _tensor_type(operation: Operation, key: str) -> str:
    if key in operation.writes:
        return f"Tensor({'ab'[operation.writes.index(key)]}!)"
    return "Tensor[]" if key in LISTS else "Tensor"


def split(call: Call, skipped: Sequence[str]) -> tuple[list[str], list[torch.Tensor], Call]:
    """The keys of a call's arrays, a tensor for each, and its scalars."""
    keys, arrays, scalars = [], [], {}
    for key, value in call.items():
        if value is None or key in skipped:
            continue
        if key in _SCALARS and (key not in ("q_start", "cache_seqlens") or not is_array(value)):
            scalars[key] = value
        elif is_list(key, value):
            keys += [key] * len(value)
            arrays += _as_tensors(call, key)
        else:
            keys.append(key)
            arrays.append(_as_tensors(call, key))
    return keys, arrays, scalars


def join(call: Call, keys: Sequence[str], arrays: Sequence[Any]) -> Call:
    """Puts what `split` took apart back into a call, and returns that."""
    for key, array in zip(keys, arrays, strict=True):
        if key in LISTS:
            call.setdefault(key, []).append(array)
        else:
            call[key] = array
    return call


def _as_tensors(call: Call, key: str) -> Any:
    value = call[key]
    if is_list(key, value):
        return [_as_tensor(call, key, n, item) for n, item in enumerate(value)]
    return _as_tensor(call, key, 0, value)


def _as_tensor(call: Call, key: str, n: int, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value
    name, first = name_of(call, key, n), "q" if "q" in call else next(iter(call))
    if key in OF_ONE_KIND:
        check_kind(name, value, TORCH, name_of(call, first))
    if is_array(value):
        return inputs.as_tensor(name, value)
    if key in ("rows", "heads"):
        _, heads, rows = axes_of(call, "q", call["q"])
        return _choice_as_tensor(value, heads if key == "heads" else rows)
    if key in ("k_scale", "v_scale"):
        # A product is one of the few uses for which the compiler does not pin a float's value.
        return torch.ones((), dtype=torch.float64, device=inputs.home(call[first])) * float(value)
    raise wrong_type(name, value, "an array")


def _choice_as_tensor(choice: Any, count: int) -> torch.Tensor:
    """`count` may be a symbol, which this does not pin to its value."""
    if isinstance(choice, list):
        return torch.tensor(choice, dtype=torch.int64, device="cpu")
    if isinstance(choice, range):
        return choice.start + choice.step * torch.arange(len(choice), device="cpu")
    if choice.step is None or choice.step > 0:
        return torch.arange(count, device="cpu")[choice]
    # Tensors take no negative step, so the slice is mirrored.
    start, stop = [None if end is None else -1 - end for end in (choice.start, choice.stop)]
    return torch.arange(count - 1, -1, -1, device="cpu")[start : stop : -choice.step]


_SCALARS = frozenset(key for key in PARAMETERS if PARAMETERS[key].scalar) | {
    "_saves", "_wanted", "_moving",
}  # fmt: skip

# With `_saves`, the forward operator's results end with the statistics and `ran_on`.
OPERATORS = {
    each.name: Operator(each.name, each, each.inputs, {"_saves": "bool"} if each is ATTEND else {})
    for each in OPERATIONS
}

# The later passes take the forward pass's call, and what that saved. Each list of flags has one for
# q, k, v and each of the call's other arrays.
SAVED = ("_result", "_statistics", "_ran_on")
PUSHED = ("_dot_result", "_dot_lse")
_AFTER = (*ATTEND.inputs, *SAVED)
# It may have `_grad_lse` too. Its results are the gradients of the arrays that are `_wanted`.
BACKWARD = Operator("backward", ATTEND, (*_AFTER, "_grad_out"), {"_wanted": "bool[]"})
# It has `_tangents` for the arrays that are `_moving`. Its results are those of out and lse.
TANGENT = Operator("tangent", ATTEND, _AFTER, {"_moving": "bool[]"})
# It takes all that those two do, and the second's results. It gives the gradients' tangents.
BACKWARD_TANGENT = Operator(
    "backward_tangent",
    ATTEND,
    (*BACKWARD.inputs, *PUSHED),
    {"_wanted": "bool[]", "_moving": "bool[]"},
)
