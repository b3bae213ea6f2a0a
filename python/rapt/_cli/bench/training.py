"""Libraries as contenders in the backward pass. Importing this module imports PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import torch

from rapt._cli.bench.check_gradients import Gradients, probe_gradient
from rapt._cli.bench.contender import Binding, Call, Differentiable, Spelling
from rapt._cli.bench.dtypes import Array, DType
from rapt._cli.bench.inputs import Form, Inputs, output_gradient
from rapt._cli.bench.pytorch import unwrap, wrap


class Training:
    """A library's backward pass: alone, over a graph recorded beforehand, or after its forward."""

    def __init__(
        self, library: Differentiable, dtypes: Sequence[DType], *, with_forward: bool
    ) -> None:
        self.name, self.version = library.name, library.version
        self._library = library
        self._dtypes = dtypes
        self._with_forward = with_forward

    def takes(self, dtype: DType) -> bool:
        return dtype in self._dtypes

    def spellings(self, inputs: Inputs) -> Iterator[Spelling]:
        for form in self._library.forms(inputs.shape):
            yield Spelling(str(form), partial(self._prepare, inputs, form))

    def _prepare(self, inputs: Inputs, form: Form) -> Call:
        graph = Graph(self._library.bind(inputs, form), inputs, form)
        forward = graph.forward if self._with_forward else cache(graph.forward)
        upstream = graph.upstream(output_gradient(inputs))

        def answer() -> Gradients:
            with self._library.refusals():
                gradients = graph.backward(forward(), graph.upstream(probe_gradient(inputs)))
            return graph.restore(gradients)

        return Call(lambda: graph.backward(forward(), upstream), answer)


class Graph:
    """A library's call on tensors that require gradients."""

    def __init__(self, binding: Binding, inputs: Inputs, form: Form) -> None:
        self.forward: Callable[[], torch.Tensor] = binding.attend
        self._leaves = [array.requires_grad_() for array in binding.arrays]
        self._orient = binding.orient
        self._inputs = inputs
        self._form = form

    def upstream(self, stored: Array) -> torch.Tensor:
        """A gradient for the output, laid out like the output."""
        arranged = self._inputs.arrange_queries(self._form, stored)
        return wrap(self._orient(arranged), self._inputs.dtype, self._leaves[0].device)

    def backward(self, output: torch.Tensor, upstream: torch.Tensor) -> Sequence[torch.Tensor]:
        return torch.autograd.grad(output, self._leaves, upstream, retain_graph=True)

    def restore(self, gradients: Sequence[torch.Tensor]) -> Gradients:
        inputs, form = self._inputs, self._form
        dq, dk, dv = (self._orient(unwrap(tensor, inputs.dtype)) for tensor in gradients)
        return Gradients(
            inputs.restore(form, dq), inputs.restore_keys(form, dk), inputs.restore_keys(form, dv)
        )
