"""The "torch" back end: the definition in PyTorch's operations, on the tensors' own device.

C++ refuses a call that names it, or whose device it has no kernels for, before anything is written.
Only then is `why_chosen` asked, so other calls pay nothing. It serves as the kernel of each
operator, which leaves autograd, vmap and compiling as they are for every back end.
"""

import os
from collections.abc import Callable
from typing import Any

import torch

from rapt import _native
from rapt._arrays import has_values
from rapt._arrays.torch import internals
from rapt._arrays.torch.kind import device_name, has_kernels
from rapt._calls import ATTEND, MERGE, Call, Operation
from rapt._errors import BackendError, UnsupportedError
from rapt._torch import NOT_FUSED, UNFUSED, passes, schema
from rapt._torch.unfused import caches, checks, derivatives, forward

REFUSALS = (BackendError, UnsupportedError)

# Each takes a call, and its twin on the host.
_KERNELS: dict[str, Callable[[Call, Call], Any]] = {
    "forward": forward.attend,
    "attend_cached": forward.attend,
    "weigh": forward.weigh,
    "weigh_keys": forward.weigh_keys,
    "merge": forward.merge,
    "differentiate": derivatives.differentiate_from_lse,
    "write_cache": caches.write,
    "read_step": caches.step,
    "append_step": caches.step,
}


def why_chosen(first: torch.Tensor, call: Call) -> str | None:
    """None if the call is not this back end's. The order of overrides is src/dispatch/choose's."""
    named = call.get("backend")
    if not has_values(first):
        return None
    if first.device.type in ("lazy", "xla"):
        # They record a graph, and lack views at the level where an operator's kernel runs.
        raise UnsupportedError(f"the tensors are on {first.device}; expected an eager device")
    if not has_kernels(first):
        reason = f"Rapt has no kernels for {device_name(first)}"
        if isinstance(named, str) and named != UNFUSED:
            raise BackendError(
                f"the backend argument asks for {named!r}, but {reason}. These can run: {UNFUSED}."
            )
        return reason
    if "_ran_on" in call:
        named = passes.backend_of(call["_ran_on"]) or named
    if named is not None:
        return "the backend argument asks for it" if named == UNFUSED else None
    for source, name in (
        ("use_backend", _native.scoped_backend.get()),
        ("the environment variable RAPT_BACKEND", os.environ.get("RAPT_BACKEND")),
    ):
        if name == UNFUSED:
            return f"{source} asks for it"
        if name and name.startswith("cuda") == first.is_cuda:
            break
    return None


def run(operator: schema.Operator, call: Call) -> Any:
    name = operator.names[0]
    with torch.no_grad(), internals.without_autocast():
        if name in _KERNELS:
            return _KERNELS[name](call, checks.checked(operator.operation, call))
        later = passes.take_later_apart(call)
        call = later.forward_call()
        run_pass = derivatives.tangent if operator is schema.TANGENT else derivatives.backward
        return run_pass(call, checks.checked(ATTEND, call), later)


def explain(call: Call) -> tuple[str, str, dict[str, str]]:
    keys, tensors, scalars = schema.split(call, ())
    why = why_chosen(call["q"], call)
    host = checks.on_host(ATTEND, schema.join(scalars, keys, tensors)) | {"backend": "reference"}
    chosen, _, others = _native.explain(passes.arguments_of(ATTEND, host))
    outranked = why if not has_kernels(call["q"]) else f"{UNFUSED} is named"
    return UNFUSED, f"{why}; {NOT_FUSED}", dict.fromkeys([*others, chosen], str(outranked))


def export(operation: Operation, call: Call) -> list[torch.Tensor]:
    """Runs a call under the ONNX exporter, where no value can be read and no loop can be kept."""
    if call.get("dropout", 0.0) > 0:
        raise UnsupportedError("dropout cannot be exported to ONNX; expected 0, as in evaluation")
    if operation not in (ATTEND, MERGE) or "_offsets" in call:
        raise UnsupportedError(
            "packed sequences, KV caches, weights and attention_backward cannot be exported to "
            "ONNX; expected rapt.attention, with a mask or key_mask that tells the sequences apart"
        )
    keys, tensors, scalars = schema.split(call, ())
    call = schema.join(scalars, keys, tensors)
    checks.check_example(operation, call)
    with internals.without_autocast():
        return forward.merge(call, call) if operation is MERGE else forward.attend_whole(call)
