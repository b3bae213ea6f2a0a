"""PyTorch's tensors, its SDPA as a peer, and derivatives. This module imports PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from rapt._cli.bench.check import sparse_grad_out
from rapt._cli.bench.contenders import Arrays, Binding, Call, Contender, Spellings
from rapt._cli.bench.inputs import BHSD, Form, Inputs
from rapt._cli.bench.problems import Array, Dialect, DType
from rapt._cli.text import one_line

_KERNELS = {
    "sdpa-flash": SDPBackend.FLASH_ATTENTION,
    "sdpa-cudnn": SDPBackend.CUDNN_ATTENTION,
    "sdpa-math": SDPBackend.MATH,
}
# The math kernel's derivatives hold many arrays of scores, and each spelling has its own graph.
_MATH_SCORE_ARRAYS = 8


@contextmanager
def allocating() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MemoryError(one_line(error)) from error


class Tensors(Arrays):
    name = "PyTorch"

    def __init__(self, threads: int, device: str) -> None:
        torch.set_num_threads(threads)
        self.device = device
        self.dialect = Dialect(self.place, torch)

    def __reduce__(self) -> tuple[Any, ...]:
        """A child process must set its own count of threads."""
        return Tensors, (torch.get_num_threads(), self.device)

    def place(self, array: Array) -> torch.Tensor:
        """A view on the CPU, and elsewhere a copy with the same strides."""
        with allocating():
            return torch.from_numpy(array).to(self.device)

    def wrap(self, stored: Array, dtype: DType) -> torch.Tensor:
        if dtype is DType.bf16:  # Few of PyTorch's operations take unsigned 16-bit numbers.
            return self.place(stored.view(np.int16)).view(torch.bfloat16)
        return self.place(stored)

    def unwrap(self, array: torch.Tensor, dtype: DType) -> Array:
        return (array.cpu().view(torch.uint16) if dtype is DType.bf16 else array.cpu()).numpy()


class Sdpa(Contender):
    """SDPA runs on the kernel that the contender's name gives, or else on its own choice."""

    refuses_with = (RuntimeError, TypeError)

    def __init__(self, name: str, tensors: Tensors) -> None:
        super().__init__(name, str(torch.__version__), tensors)

    def bind(self, inputs: Inputs, form: Form) -> Binding:
        shape = inputs.shape
        q, k, v = (self.arrays.wrap(form.transpose(x), inputs.dtype) for x in inputs.arrange(form))
        options: dict[str, Any] = {"enable_gqa": True} if q.shape[1] != k.shape[1] else {}
        if shape.hides_keys and shape.q_len == shape.kv_len:
            options["is_causal"] = True
        elif shape.hides_keys:
            # `is_causal` aligns top-left. An additive mask spares SDPA converting a bool one.
            hidden = self.arrays.place(~shape.visible_keys(np.arange(shape.q_len)))
            options["attn_mask"] = q.new_zeros(hidden.shape).masked_fill(hidden, -torch.inf)
        attend = partial(scaled_dot_product_attention, **options)
        if self.name in _KERNELS:
            attend = partial(_on_kernel, _KERNELS[self.name], attend)
        return Binding([q, k, v], attend, BHSD)


class MathSdpa(Sdpa):
    may_store_scores = True

    def has_room(self, workspace_bytes: float) -> bool:
        return super().has_room(_MATH_SCORE_ARRAYS * workspace_bytes)

    def bind(self, inputs: Inputs, form: Form) -> Binding:
        self.require_room(inputs.shape, str(form))
        return super().bind(inputs, form)


def _on_kernel(
    kernel: SDPBackend, attend: Callable[..., torch.Tensor], *arrays: torch.Tensor
) -> torch.Tensor:
    with sdpa_kernel(kernel):
        return attend(*arrays)


def jvp_call(contender: Contender, inputs: Inputs, form: Form) -> Call:
    """The output and its tangent, of which the second is the answer."""
    arrays, function, axes = contender.bind(inputs, form)
    tangents = contender.bind(inputs.tangents, form).arrays
    jvp = partial(torch.func.jvp, function, tuple(arrays), tuple(tangents))
    return contender.call(lambda: jvp()[1], inputs, axes)


class Graph:
    """A contender's call on tensors that require gradients."""

    def __init__(self, contender: Contender, inputs: Inputs, form: Form) -> None:
        binding = contender.bind(inputs, form)
        self.forward, self._axes = binding.attend, binding.axes
        self._leaves = [array.requires_grad_() for array in binding.arrays]
        self._arrays, self._inputs, self._form = contender.arrays, inputs, form

    def like_output(self, stored: Array) -> Any:
        in_memory = self._form.transpose(self._inputs.arrange_queries(self._form, stored))
        return self._arrays.wrap(self._axes.transpose(in_memory), self._inputs.dtype)

    def backward(self, output: torch.Tensor, grad_out: torch.Tensor) -> Sequence[torch.Tensor]:
        return torch.autograd.grad(output, self._leaves, grad_out, retain_graph=True)

    def backward_twice(
        self, output: torch.Tensor, grad_out: torch.Tensor, tangents: Sequence[torch.Tensor]
    ) -> Sequence[torch.Tensor]:
        """The gradients of a penalty whose own gradient, in dq, dk and dv, is `tangents`."""
        gradients = torch.autograd.grad(output, self._leaves, grad_out, create_graph=True)
        return torch.autograd.grad(gradients, self._leaves, tangents, retain_graph=True)

    def restore(self, gradients: Sequence[torch.Tensor]) -> list[Array]:
        inputs = self._inputs
        dq, dk, dv = (self._axes.transpose(self._arrays.unwrap(x, inputs.dtype)) for x in gradients)
        return [inputs.restore(dq), inputs.restore_keys(dk), inputs.restore_keys(dv)]


def backward_spellings(
    contender: Contender, inputs: Inputs, *, with_forward: bool, twice: bool = False
) -> Spellings:
    """The backward pass runs after its forward pass, or alone over a graph recorded beforehand."""

    def prepare(inputs: Inputs, form: Form) -> Call:
        graph = Graph(contender, inputs, form)
        forward = graph.forward if with_forward else cache(graph.forward)
        grad_out = graph.like_output(inputs.grad_out)
        backward = graph.backward
        if twice:
            tangents = contender.bind(inputs.tangents, form).arrays
            backward = partial(graph.backward_twice, tangents=tangents)

        def answer() -> list[Array]:
            with contender.refusals():
                gradients = backward(forward(), graph.like_output(sparse_grad_out(inputs)))
            return graph.restore(gradients)

        return Call(lambda: backward(forward(), grad_out), answer)

    return contender.in_each_form(prepare, inputs)
