"""Makes a checkpoint's recomputation go where its forward pass went.

Rapt and PyTorch save different tensors and drop different weights. So if one ran the forward pass
and the other repeated it, the gradients would be refused or, under dropout, silently wrong.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from contextvars import ContextVar
from functools import partial, wraps
from types import FrameType, ModuleType
from typing import Any

from rapt._errors import UnsupportedError
from rapt.compat._reroute.patching import replace, when_imported

Function = Callable[..., Any]

_MODULE = "torch.utils.checkpoint"

# The fused operators of PyTorch that a rerouted call stands for, on the CPU and on a GPU.
_FUSED = {
    "cpu": ("flash_attention_for_cpu",),
    "cuda": ("flash_attention", "efficient_attention", "cudnn_attention"),
}

# Whether this is the recomputation of a forward pass that was rerouted.
_is_repeating = ContextVar("rapt_is_repeating", default=False)
_in_force: set[str] = set()


def reroute(undo: ExitStack, install: Function, sdpa: bool, flex: bool) -> None:
    if sdpa:
        _in_force.add("sdpa")
        undo.callback(_in_force.clear)
    reinstall = partial(install, flash_attn=False, sdpa=sdpa, flex=flex, xformers=False)
    when_imported(undo, _MODULE, partial(_repeat_alike, reinstall))
    when_imported(undo, _MODULE, _translate_policies)


def is_math_alone_enabled() -> bool:
    flags = sys.modules["torch"]._C
    return bool(
        not flags._get_flash_sdp_enabled()
        and not flags._get_mem_efficient_sdp_enabled()
        and not flags._get_cudnn_sdp_enabled()
        and flags._get_math_sdp_enabled()
    )


def repeats_pytorchs_call() -> bool:
    """Whether a checkpoint is recomputing what it ran before the rerouting began."""
    torch = sys.modules["torch"]
    node = torch._C._current_autograd_node()
    if node is None or _is_repeating.get():
        return False
    # Another library's autograd function or hook may well be repeating a call that Rapt served.
    return _is_checkpoint(node) or any(
        frame.f_code.co_name == "recompute_fn" and frame.f_globals.get("__name__") == _MODULE
        for frame in _frames(sys._getframe(1))
    )


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_checkpoint(node: object) -> bool:
    """Whether it is the context of PyTorch's reentrant checkpoint."""
    return getattr(getattr(node, "_forward_cls", None), "__module__", None) == _MODULE


def _is_other_function(node: object) -> bool:
    """Whether it is the context of an autograd function other than PyTorch's checkpoint."""
    is_function = isinstance(node, sys.modules["torch"].autograd.function.BackwardCFunction)
    return is_function and not _is_checkpoint(node)


def _repeat_alike(reinstall: Function, undo: ExitStack, checkpoint: ModuleType) -> None:
    forward, start = checkpoint.CheckpointFunction.forward, checkpoint._CheckpointFrame.__init__

    @wraps(forward)
    def forward_reentrant(ctx: Any, *args: Any) -> Any:
        results = forward(ctx, *args)
        ctx.run_function = _as_now(reinstall, ctx.run_function)
        return results

    @wraps(start)
    def start_frame(frame: Any, *args: Any, **kwargs: Any) -> None:
        start(frame, *args, **kwargs)
        frame.recompute_fn = _as_now(reinstall, frame.recompute_fn)

    replace(undo, checkpoint.CheckpointFunction, "forward", staticmethod(forward_reentrant))
    replace(undo, checkpoint._CheckpointFrame, "__init__", start_frame)


def _as_now(reinstall: Function, function: Function) -> Function:
    """`function`, under the rerouting and the choice of back ends that are in force now."""
    from torch.nn import attention

    if repeats_pytorchs_call():
        return function
    was_math_alone = is_math_alone_enabled()
    backends = attention._cur_sdpa_kernel_backends()

    def repeat(*args: Any) -> Any:
        with ExitStack() as stack:
            stack.enter_context(reinstall())
            stack.callback(_is_repeating.reset, _is_repeating.set(True))
            if is_math_alone_enabled() != was_math_alone:
                stack.enter_context(attention.sdpa_kernel(backends))
            return function(*args)

    return repeat


def guard_other_functions() -> None:
    """Stops the autograd functions around this call from running backward after the rerouting.

    It is for a call with dropout. Such a function is another library's checkpoint, which cannot be
    told how to recompute.
    """
    torch = sys.modules["torch"]
    # Both modes of differentiation are off only there, and in inference mode.
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return
    for frame in _frames(sys._getframe(1)):
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount > 0:
            ctx: Any = frame.f_locals.get(code.co_varnames[0])
            if _is_other_function(ctx):
                ctx.register_prehook(_check_in_force)


def _check_in_force(_gradients: object) -> None:
    if "sdpa" not in _in_force:
        raise UnsupportedError(
            "an autograd.Function ran attention with dropout on Rapt, and would repeat it on "
            "PyTorch with another pattern; expected its backward pass before the rerouting ends"
        )


def _translate_policies(undo: ExitStack, checkpoint: ModuleType) -> None:
    """A selective checkpoint that saves PyTorch's fused attention saves Rapt's too."""
    policies = checkpoint.CheckpointPolicy
    saving = (True, policies.MUST_SAVE, policies.PREFER_SAVE)

    def decide(policy: Function, context: Any, operator: Any, *args: Any, **kwargs: Any) -> Any:
        answer = policy(context, operator, *args, **kwargs)
        is_open = answer in (False, policies.PREFER_RECOMPUTE)
        if is_open and str(operator).startswith("rapt.forward"):
            q, k, v, *_ = args
            for name in _FUSED.get(q.device.type, ()):
                fused = getattr(sys.modules["torch"].ops.aten, f"_scaled_dot_product_{name}")
                if (other := policy(context, fused.default, q, k, v)) in saving:
                    return other
        return answer

    def translating(start: Function) -> Function:
        @wraps(start)
        def start_mode(mode: Any, policy_fn: Function, *args: Any, **kwargs: Any) -> None:
            start(mode, partial(decide, policy_fn), *args, **kwargs)

        return start_mode

    for mode in (checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode):
        replace(undo, mode, "__init__", translating(mode.__init__))
