"""Calls a function on tensor stand-ins, and watches what else it asks of PyTorch.

An autograd function would simply run its forward on the stand-ins, and its backward would be lost.
Inside a torch.func transform it is dispatched like an operator instead, so tracing takes place
inside one, as it does in PyTorch's own flex_attention.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from rapt._arrays.torch import internals
from rapt._errors import UnsupportedError
from rapt._trace import source
from rapt._trace.stand_in import StandIn
from rapt._trace.table import contents
from rapt._trace.tape import Tape
from rapt._trace.torch import custom  # noqa: F401 (rules)
from rapt._trace.torch.stand_in import FROM_LISTS, RANDOM, TensorStandIn, is_from_list, stand_in

swap_callback = internals.swap_dynamo_callback

# A guard checks what these tell of a tensor, except for the two by which a tape finds changes.
_METADATA = frozenset(
    [getattr(torch.Tensor, x).__get__ for x in ("shape", "ndim", "dtype", "device", "is_cuda")]
    + [getattr(torch.Tensor, x) for x in ("__len__", "dim", "numel", "size")]
    + list(internals.READ_FOR_CHANGES)
)
# PyTorch refuses these in words that would not tell a user what to do.
_EXPLANATIONS = {
    ("must override the setup_context",): (
        "it calls an autograd.Function whose forward takes ctx; expected one with a separate "
        "setup_context, as torch.func and PyTorch's flex_attention do"
    ),
    ("vmap", "random"): RANDOM,
    ("Inplace update to inference",): "it changes a captured tensor in place; expected a new value",
    ("UncapturedHigherOrderOpError",): (
        "it calls torch.cond or a loop operator; expected torch.where"
    ),
}


def modes() -> Hashable:
    """The settings that a trace depends on. Autocast and other modes never see a stand-in."""
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()


def new_tape(is_mask: bool, device: Any) -> Tape:
    tape = Tape(is_mask, device, stand_in)
    if not is_mask and torch.is_grad_enabled():
        tape.is_recording = torch.is_grad_enabled
    return tape


class _Watcher(TorchFunctionMode):
    """Finds stand-ins in lists, where PyTorch does not look, and notes all work on real tensors.

    It keeps stand-ins from other modes, since that of torch.export would ask an index for a value.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if TensorStandIn in types or is_from_list(function, args):
            with self:  # A rule may itself read a tensor, such as the end of a slice.
                return TensorStandIn.__torch_function__(function, types, args, kwargs)
        if function not in _METADATA:
            contents.were_read = True
        return function(*args, **(kwargs or {}))


def call(function: Callable[..., Any], is_guarded: bool, *arguments: StandIn) -> Any:
    if torch.is_inference_mode_enabled():
        # A tensor that is made there keeps no count of its changes, by which the tape finds them.
        with internals.outside_inference_mode():
            return call(function, is_guarded, *arguments)
    needs_mode = is_guarded or not FROM_LISTS.isdisjoint(source.names_used_by(function))
    internals.enter_transform()
    try:
        if not (needs_mode or internals.has_function_mode()):
            return function(*arguments)
        with _Watcher():
            # A caller may have switched modes off, and torch.jit.trace makes sizes tensors.
            if not internals.has_function_mode() or internals.is_jit_tracing():
                contents.were_read = True
            return function(*arguments)
    except RuntimeError as error:
        for words, explanation in _EXPLANATIONS.items():
            if all(word in f"{type(error).__name__} {error}" for word in words):
                raise UnsupportedError(explanation).with_traceback(error.__traceback__) from None
        raise
    finally:
        internals.leave_transform()
