"""What Rapt needs from PyTorch that has no public name."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch import config as functorch_config
from torch._functorch.autograd_function import custom_function_call
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils import _pytree
from torch.utils._python_dispatch import _disable_current_modes

# An autograd function for use inside an operator. There torch.func has already picked out one level
# of differentiation, as it does for a built-in operator, and an ordinary function would be refused.
KernelFunction: Any = _SingleLevelFunction
allow_kernel_functions: Callable[[], Any] = enable_single_level_autograd_function

tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
apply_autograd_function = custom_function_call
is_jit_tracing = torch._C._is_tracing


def is_intercepted() -> bool:
    """Whether PyTorch must see each operation: it is compiling, transforming or watching them."""
    return (
        torch.compiler.is_compiling()
        or is_transforming()
        or torch._C._len_torch_dispatch_stack() > 0
        or in_forward_mode()
    )


def is_transforming() -> bool:
    return torch._C._are_functorch_transforms_active()


def nodes_under_memory_budget() -> list[Any]:
    """The graph traced so far, if the compiler may recompute any part of it to save memory."""
    mode = get_proxy_mode()
    if mode is None or functorch_config.activation_memory_budget >= 1:
        return []
    return list(mode.tracer.graph.nodes)


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_fake(tensor: object) -> bool:
    return isinstance(tensor, FakeTensor)


def is_efficient_zero(tensor: torch.Tensor) -> bool:
    return tensor._is_zerotensor()


def below_autograd(operator: Callable[..., Any], arguments: tuple[Any, ...]) -> Callable[[], Any]:
    """The rest of an operator's dispatch, to be run in the present gradient modes.

    An autograd function switches those off, which would hide the operator from outer transforms.
    """
    backward_mode, forward_mode = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

    def proceed() -> Any:
        with (
            torch.set_grad_enabled(backward_mode),
            forward_ad._set_fwd_grad_enabled(forward_mode),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            return operator(*arguments)

    return proceed


def enter_transform() -> None:
    """Until `leave_transform`, this thread is inside a vmap over no tensor."""
    torch._C._functorch._vmap_increment_nesting(1, "error")


def leave_transform() -> None:
    torch._C._functorch._vmap_decrement_nesting()


def run_cpu_kernel(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls what is registered for an operator, and none of the layers above it."""
    overload = getattr(operator, "default", operator)
    with temporarily_clear_interpreter_stack(), _disable_current_modes():
        return overload.redispatch(
            torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs
        )


def plain_zeros(kind: type[torch.Tensor], shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    """A real tensor of a subclass, whatever mode is active."""
    with _disable_current_modes():
        return torch.zeros(shape, dtype=dtype, device="cpu").as_subclass(kind)
