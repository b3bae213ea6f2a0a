"""Why a rerouted call is left to PyTorch. Each reason is a phrase for `rapt run` to print.

What can be seen beforehand is told here, since a compiled call is checked only when its graph runs.
For the rest, an eager call is tried and its error gives the reason.
"""

import torch
from torch import Tensor
from torch._C import _functorch
from torch._subclasses import fake_tensor, functional_tensor

from rapt._arrays.torch import internals
from rapt._errors import ArgumentError, ArgumentTypeError, KernelFaultError, UnsupportedError
from rapt.compat._reroute import serves

# Rapt's other errors are faults of the program or of the machine, which must be heard of.
REFUSALS = (ArgumentError, ArgumentTypeError, UnsupportedError)
REFUSED = "arguments that Rapt refuses"
UNTRACEABLE = "a function that cannot be traced"
BEYOND = "a derivative that Rapt lacks"
REPEATED = "recomputing what ran before the rerouting"

_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_LARGEST_HEAD = 1024
_MOST_AXES = 12
_TRACERS = (fake_tensor.FakeTensor, functional_tensor.FunctionalTensor)


def of_error(error: Exception, has_functions: bool = False) -> str:
    """The reason for one of `REFUSALS`. An earlier call's fault on a GPU is raised again."""
    if isinstance(error, KernelFaultError):
        raise error
    return UNTRACEABLE if has_functions and isinstance(error, UnsupportedError) else REFUSED


def of_tensor(tensor: Tensor) -> str | None:
    if not (tensor.is_cpu or serves(tensor.device.type, tensor.device.index)):
        return "a device that Rapt cannot use"
    if tensor.is_nested:
        # The compiler cannot trace the making of the result.
        return "nested tensors in a graph" if fake_tensor.is_fake(tensor) else None
    if type(tensor) is Tensor:
        return None
    if torch.compiler.is_dynamo_compiling():
        is_opaque = hasattr(tensor, "__tensor_flatten__") and not hasattr(tensor, "trigger_wait")
    else:
        is_opaque = internals.is_opaque(tensor) and not isinstance(tensor, _TRACERS)
    return "a tensor subclass with its own dispatch" if is_opaque else None


def of_inputs(query: Tensor, key: Tensor, value: Tensor, mask: object = None) -> str | None:
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        return REFUSED
    reason = of_tensor(query) or of_tensor(key) or of_tensor(value)
    if reason is None and isinstance(mask, Tensor):
        reason = of_tensor(mask)
    if reason is not None or query.is_nested or value.is_nested:
        return reason
    q_shape, v_shape = query.shape, value.shape
    if query.dtype not in _TYPES or not (1 < len(q_shape) <= _MOST_AXES and len(v_shape) > 1):
        return REFUSED
    if q_shape[-1] > _LARGEST_HEAD or v_shape[-1] > _LARGEST_HEAD:
        return f"a head of more than {_LARGEST_HEAD} channels"
    return None


def of_transforms() -> str | None:
    """The derivatives that PyTorch gives faster. Dynamo cannot trace this."""
    if not internals.is_transforming():
        return None
    levels = [level.key() for level in _functorch.get_interpreter_stack()]
    forward = levels.count(_functorch.TransformType.Jvp) or int(internals.in_forward_mode())
    if forward > 1 or forward + levels.count(_functorch.TransformType.Grad) > 2:
        return BEYOND
    return None


def needs_gradient(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """At any level of the transforms, or outside them all."""
    if not torch.is_grad_enabled():
        return False
    if internals.in_forward_mode():
        return True  # A tangent may need one, even if its tensor does not.
    if internals.is_transforming():
        return any(x is not None and _is_tracked(x) for x in (query, key, value, mask))
    is_mask_tracked = mask is not None and mask.requires_grad
    return query.requires_grad or key.requires_grad or value.requires_grad or is_mask_tracked


def _is_tracked(tensor: Tensor) -> bool:
    while not tensor.requires_grad and _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.requires_grad
