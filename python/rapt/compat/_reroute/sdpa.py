"""Reroutes PyTorch's `scaled_dot_product_attention`, once the program has imported PyTorch.

Rapt registers a kernel for the operator instead of replacing the Python function. So it is reached
through every name that the function has been given, and tensor subclasses that recognise the
function still do.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from types import ModuleType
from typing import Any

import rapt
from rapt.compat._reroute.patching import add_kernel, forget_compiled_code, replace, when_imported

# `inference_mode` skips the autograd keys, and `vmap` decomposes the operator before it gets there.
# An autograd key must be registered before its back end's key and removed after it, or the
# dispatcher is left with a stale entry.
_KEYS = (
    "AutogradCPU",
    "CPU",
    "AutogradCUDA",
    "CUDA",
    "AutogradNestedTensor",
    "NestedTensorCPU",
    "NestedTensorCUDA",
    "FuncTorchBatched",
    "FuncTorchVmapMode",
)


def reroute(undo: ExitStack) -> None:
    when_imported(undo, "torch", _register_kernels)
    when_imported(undo, "torch", _serve_the_fast_path)
    when_imported(undo, "torch.nn.attention.bias", _serve_causal_biases)
    when_imported(undo, "torch.nested._internal.ops", _serve_jagged_tensors)
    when_imported(undo, "torch._inductor.codecache", _separate_cache_entries)


def _register_kernels(undo: ExitStack, torch: ModuleType) -> None:
    operator = torch.ops.aten.scaled_dot_product_attention.default
    undo.callback(_forget_traces, operator)
    attend = _rapt_or_else(operator.decompose)
    for key in _KEYS:
        add_kernel(undo, operator, attend, key)
    # Under `inference_mode` the compiler of PyTorch 2.6 calls this, and consults no kernel.
    operator.decompose = attend
    undo.callback(delattr, operator, "decompose")
    _forget_traces(operator)


# The modules that take the calls are imported at the first one: the rerouting may begin in the
# midst of importing PyTorch, or the drop-in.


def _rapt_or_else(pytorchs: Callable[..., object]) -> Callable[..., object]:
    def attend(*args: Any, **kwargs: Any) -> object:
        import rapt.compat._reroute.sdpa_call as call

        return call.attend(pytorchs, *args, **kwargs)

    return attend


def _forget_traces(operator: Any) -> None:
    """Drop what `torch.compile` has learnt about the operator, as it now means something else."""
    operator._dispatch_cache.clear()
    forget_compiled_code()


def _serve_the_fast_path(undo: ExitStack, torch: ModuleType) -> None:
    """In eval mode PyTorch's attention layers run a fused operator, with no SDPA in it."""
    operator = torch.ops.aten._native_multi_head_attention.default
    # Every call passes this key last, in any mode, and the device's own kernel stays within reach.
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def attend(keys: Any, *args: Any) -> object:
        import rapt.compat._reroute.sdpa_call as call

        return call.attend_in_layer(partial(operator.redispatch, keys & below), *args)

    add_kernel(undo, operator, attend, "BackendSelect", with_keyset=True)


def _serve_causal_biases(undo: ExitStack, bias: ModuleType) -> None:
    """A `CausalBias` never reaches the operator: PyTorch would first spell it out as a mask."""
    dispatch = _rapt_or_else(bias.CausalBias._dispatch)
    replace(undo, bias.CausalBias, "_dispatch", staticmethod(dispatch))


def _serve_jagged_tensors(undo: ExitStack, operators: ModuleType) -> None:
    """A jagged tensor never reaches the operator either: PyTorch has a function for it."""
    name = "jagged_scaled_dot_product_attention"
    replace(undo, operators, name, _rapt_or_else(getattr(operators, name)))


def _separate_cache_entries(undo: ExitStack, codecache: ModuleType) -> None:
    """Keep rerouted programs apart from plain ones in the compiler's disk cache.

    Both have the same graph when the key is made, so each would load the other's code. The public
    `cache_key_tag` will not do: it holds for one thread, and belongs to the program.
    """
    original = codecache.FxGraphHashDetails.__init__

    @wraps(original)
    def describe(details: Any, *args: Any, **kwargs: Any) -> None:
        from rapt._torch.schema import REVISION

        original(details, *args, **kwargs)
        details.sdpa_rerouted_to = f"rapt {rapt.__version__} {REVISION}"

    replace(undo, codecache.FxGraphHashDetails, "__init__", describe)
