"""What Rapt needs from PyTorch that has no public name.

It imports nothing from Rapt, so any part that has met a tensor may import it.
"""

import contextlib
import functools
import importlib.util
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch._functorch import config as functorch_config
from torch._functorch.autograd_function import autograd_function_apply, custom_function_call
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.fx import _pytree as fx_pytree
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode
from torch.utils import _pytree
from torch.utils._python_dispatch import _disable_current_modes

# An autograd function for use inside an operator. There torch.func has already picked out one level
# of differentiation, as it does for a built-in operator, and an ordinary function would be refused.
KernelFunction: Any = _SingleLevelFunction
allow_kernel_functions: Callable[[], Any] = enable_single_level_autograd_function

tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
register_pytree_node = _pytree.register_pytree_node
register_pytree_flatten_spec = fx_pytree.register_pytree_flatten_spec
# In older versions a strict export traces the example inputs themselves, not just their leaves.
EXPORTS_FROM_LEAVES = torch.__version__ >= "2.11"
AttributeKey = _pytree.GetAttrKey
apply_autograd_function = custom_function_call
apply_traced_autograd_function = autograd_function_apply
tensor_without_memory: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
has_function_mode = torch._C._is_torch_function_mode_enabled
# Sets the callback by which Dynamo compiles each frame that starts, and returns the last one.
# The plain getter is of no use: in PyTorch 2.6 it drops a reference, which ends in a crash.
swap_dynamo_callback: Callable[[Any], Any] = torch._C._dynamo.eval_frame.set_eval_frame
is_jit_tracing = torch._C._is_tracing
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
without_autocast: Callable[[], Any] = torch._C._DisableAutocast
is_transforming = torch._C._are_functorch_transforms_active
# The context in which work shows in torch.profiler as an operator does: (name, inputs).
profiled: Callable[..., Any] = torch._C._profiler._RecordFunctionFast
is_profiling = torch._C._autograd._profiler_enabled
# A tensor of the older vmap, by which autograd itself batches gradients.
is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor
_DEVICE_KEYS = (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA)
_is_compiling = torch.compiler.is_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack

# PyTorch 2.6 has another name for this class, and gives it the operands in one tuple.
_HAS_BASE_HOP = importlib.util.find_spec("torch._higher_order_ops.base_hop") is not None
_BaseOperator: Any = (
    importlib.import_module("torch._higher_order_ops.base_hop").BaseHOP
    if _HAS_BASE_HOP
    else importlib.import_module("torch._higher_order_ops.prim_hop_base").PrimHOPBase
)
NO_OPERANDS: tuple[Any, ...] = () if _HAS_BASE_HOP else ((),)


def is_intercepted() -> bool:
    """Whether PyTorch must see each operation: it is compiling, transforming or watching them."""
    return _is_compiling() or is_transforming() or _dispatch_modes() > 0 or in_forward_mode()


def is_recording() -> bool:
    """Whether Python is running this code in order to record a graph, as export and make_fx do."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return _is_compiling() or get_proxy_mode() is not None


def unrecorded() -> contextlib.AbstractContextManager[Any]:
    """Operations in this context stay out of any graph that is being recorded."""
    return disable_proxy_modes_tracing() if _dispatch_modes() else contextlib.nullcontext()


def is_compiler_running() -> bool:
    """Whether the caller runs inside a compilation, as opposed to being traced by one."""
    return torch._guards.TracingContext.try_get() is not None


def nodes_under_memory_budget() -> list[Any]:
    """The graph traced so far, if the compiler may recompute any part of it to save memory."""
    mode = get_proxy_mode()
    if mode is None or functorch_config.activation_memory_budget >= 1:
        return []
    return list(mode.tracer.graph.nodes)


def in_forward_mode() -> bool:
    """It is false while a compiled graph that enters a dual level runs, or is traced again."""
    return forward_ad._current_level >= 0


# The mark of `torch.compiler.assume_constant_result`. A guard could not see into the graph.
in_forward_mode._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_exporting_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


# Dynamo would take PyTorch's own answer to be no.
is_exporting_onnx._dynamo_marked_constant = True  # type: ignore[attr-defined]


def hint_of(number: Any) -> Any:
    """A symbol's value for the example inputs, which this does not pin it to."""
    return number.node.hint if isinstance(number, (torch.SymInt, torch.SymFloat)) else number


def has_fused_sdpa(*inputs: Any, **options: Any) -> bool:
    """Whether SDPA would run a kernel of linear memory, as opposed to the plain formula."""
    try:
        return bool(torch._fused_sdp_choice(*inputs, **options) > 0)
    except RuntimeError:
        return False  # The device offers no choice, or the program has ruled out all that fit.


def carries_tangents() -> bool:
    """Operations do so even under no_grad, but not inside an autograd function."""
    return in_forward_mode() and torch._C._is_fwd_grad_enabled()


def forward_mode_enabled() -> contextlib.AbstractContextManager[Any]:
    """An autograd function's jvp runs with this off, which would hide it from an outer jvp."""
    return forward_ad._set_fwd_grad_enabled(True)


def gradients_asked_of(ctx: Any) -> list[bool]:
    """`ctx.needs_input_grad`, less the inputs from which this backward pass wants nothing."""
    nodes = (node for node, _ in ctx.next_functions if node is not None)
    return [flag and _will_run(next(nodes)) for flag in ctx.needs_input_grad]


def _will_run(node: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:
        return True  # It is a leaf that torch.autograd.grad names, or no engine is running.


def is_fake(tensor: object) -> bool:
    return isinstance(tensor, FakeTensor)


def is_pending_collective(tensor: object) -> bool:
    """Whether it is the result of a functional collective, which may not have arrived yet."""
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    return isinstance(tensor, getattr(collectives, "AsyncCollectiveTensor", ()))


def wait_for(pending: Any) -> torch.Tensor:
    arrived: torch.Tensor = pending.trigger_wait()
    return arrived


def is_opaque(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass, such as DTensor, whose values only its own dispatch knows."""
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return not is_plain and not is_pending_collective(tensor)


def innermost_batch(gradient: torch.Tensor) -> tuple[int, int]:
    """The level and the size of a batched gradient's innermost batch."""
    # PyTorch tells neither. But asked to remove a level that is absent, it adds an axis of the
    # size that it was given.
    for level in range(63, 0, -1):
        size = len(unbatch(gradient, level, 1))
        if size == len(unbatch(gradient, level, 2)):
            return level, size
    raise AssertionError("a batched gradient has no level")


def unbatch(gradient: torch.Tensor, level: int, size: int) -> torch.Tensor:
    return torch._remove_batch_dim(gradient, level, size, 0)


def rebatch(gradients: torch.Tensor, level: int) -> torch.Tensor:
    return torch._add_batch_dim(gradients, 0, level)


def flop_registries() -> list[dict[Any, Any]]:
    """PyTorch's own, if it has been loaded, and the copy that each counter in force has made."""
    module = sys.modules.get("torch.utils.flop_counter")
    if module is None:
        return []
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    counters = [mode.counter for mode in modes if isinstance(mode, module._FlopCounterMode)]
    return [owner.flop_registry for owner in (module, *counters)]


def current_stream(gpu: int) -> int:
    """torch.cuda.current_stream(gpu).cuda_stream, without the microseconds of making an object."""
    return torch._C._cuda_getCurrentRawStream(gpu)


def mark_dynamic(tensor: torch.Tensor) -> None:
    """torch._dynamo.maybe_mark_dynamic(tensor, 0), without the seconds that its import takes."""
    tensor._dynamo_weak_dynamic_indices = {0}  # type: ignore[attr-defined]


def was_edited(tensor: torch.Tensor) -> bool:
    """Whether it has been changed in place. An inference tensor keeps no record of that."""
    return not tensor.is_inference() and tensor._version > 0


def owners_of(tensor: torch.Tensor) -> float:
    """How many tensors see its memory. There is no bound if a file, process or library lent it."""
    storage = tensor.untyped_storage()
    # The Python object that was just asked for counts as one more.
    return torch._C._storage_Use_Count(storage._cdata) - 1 if storage.resizable() else math.inf


def writes_first_argument(operator: Any) -> bool:
    alias = operator._schema.arguments[0].alias_info
    return alias is not None and bool(alias.is_write)


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors that this call changes."""
    parameters = operator._schema.arguments
    given = {each.name: value for each, value in zip(parameters, args, strict=False)} | kwargs
    names = [each.name for each in parameters if each.alias_info and each.alias_info.is_write]
    return tree_leaves([given.get(name) for name in names])


def is_efficient_zero(tensor: torch.Tensor) -> bool:
    return tensor._is_zerotensor()


def below_autograd(operator: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """The rest of an operator's dispatch.

    Call it outside any autograd function, which would switch the gradient modes off, and so hide
    the operator from outer transforms.
    """
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*arguments, **keywords)


def is_plain_dispatch(keys: Any) -> bool:
    """Whether nothing but a device's kernel lies below autograd, among these dispatch keys."""
    return (keys & torch._C._after_autograd_keyset).highestPriorityTypeId() in _DEVICE_KEYS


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


@contextlib.contextmanager
def plain_dispatch() -> Iterator[None]:
    """Calls reach the dispatcher, and then a subclass, as if no transform or mode were active."""
    with (
        torch._C.DisableTorchFunction(),
        temporarily_clear_interpreter_stack(),
        _disable_current_modes(),
        torch._C._DisableAutocast(),
        torch._C._DisablePythonDispatcher(),
    ):
        yield


@contextlib.contextmanager
def outside_inference_mode() -> Iterator[None]:
    with torch._C._InferenceMode(False):
        torch._C._set_grad_enabled(False)  # Leaving the guard restores this too.
        yield


@contextlib.contextmanager
def own_autograd() -> Iterator[None]:
    """Lets an operator's kernel, which runs below autograd, record and differentiate a graph that
    neither the caller's tangents nor its saved-tensor hooks take part in."""
    were_hooks_off = torch._C._autograd._saved_tensors_hooks_set_tracing(True)
    try:
        # Autograd's engine forgets that kernel functions were allowed, which the last one restores.
        with (
            torch._C._InferenceMode(False),
            forward_ad._set_fwd_grad_enabled(False),
            allow_kernel_functions(),
        ):
            yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(were_hooks_off)


def decomposition_of(operator: Any) -> Callable[..., Any] | None:
    """PyTorch's own definition of an operator in terms of others."""
    if operator.namespace == "prims":
        return getattr(operator, "impl_aten", None)
    return operator.decompose if operator._can_decompose() else decomposition_table.get(operator)


def plain_zeros(kind: type[torch.Tensor], shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    """A real tensor of a subclass, whatever mode is active."""
    with _disable_current_modes():
        return torch.zeros(shape, dtype=dtype, device="cpu").as_subclass(kind)


class SubgraphOperator(_BaseOperator):  # type: ignore[misc]
    """Dynamo turns `operator(body, *NO_OPERANDS)` into `run(graph of body, what it captures)`."""

    def __init__(self, name: str, run: Callable[[Any, Sequence[Any]], Any]) -> None:
        super().__init__(name)
        self._run = run

    def __call__(self, body: Any, *operands: Any) -> Any:
        return self._run(body, operands[0] if NO_OPERANDS else operands)


def skip_alias_check(undo: contextlib.ExitStack) -> None:
    """For the body of a `SubgraphOperator`. Older versions have no such check."""
    from torch._dynamo.variables import higher_order_ops

    variable: Any = getattr(higher_order_ops, "BaseHOPVariable", None)
    if hasattr(variable, "supports_aliasing"):
        undo.callback(setattr, variable, "supports_aliasing", variable.supports_aliasing)
        variable.supports_aliasing = True


def node_being_traced() -> Any:
    """The node whose function Dynamo is now calling, to learn the shapes of its result."""
    from torch._dynamo.utils import get_current_node

    return get_current_node()


def example_of(node: Any) -> Any:
    return node.meta.get("example_value")


def attribute_of(node: Any) -> Any:
    """What a get_attr node names. A graph that Dynamo is still building has no module yet."""
    module = node.graph.owning_module
    if module is not None:
        return functools.reduce(getattr, node.target.split("."), module)
    return _graph_being_traced().nn_modules[node.target]


def _graph_being_traced() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output


def compilers_fake_mode() -> Any:
    return _graph_being_traced().fake_mode


def context_operands(node: Any) -> list[None]:
    """In older versions, the graphs of a traced autograd function begin with an unused ctx."""
    return [None] if "args_tensor_mask" in node.kwargs else []


def after_compiling(clean_up: Callable[[], None]) -> None:
    """Has Dynamo call it on finishing the present frame, or on giving that up."""
    _graph_being_traced().add_cleanup_hook(clean_up)


def without_numpy_wrapper(target: Any) -> Any:
    """NumPy's function, operator or method, for what Dynamo records in its place."""
    kind = type(target).__name__
    if kind == "numpy_to_tensor_wrapper":
        return getattr(np, target.f.__name__)
    if kind == "numpy_method_wrapper":
        return lambda array, *args, **kwargs: getattr(array, target.method)(*args, **kwargs)
    return target.op if kind == "numpy_operator_wrapper" else target


READ_FOR_CHANGES = (torch.Tensor.is_inference, vars(torch._C.TensorBase)["_version"].__get__)


def changes_to(tensor: torch.Tensor) -> int:
    """How often it has been changed in place. Inference mode keeps no count."""
    return 0 if tensor.is_inference() else int(tensor._version)
