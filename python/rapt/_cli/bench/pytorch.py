"""PyTorch's `scaled_dot_product_attention` as a peer. Importing this module imports PyTorch."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from rapt._cli.bench.contender import Binding, Call, RefusedError, Spelling
from rapt._cli.bench.device import CPU
from rapt._cli.bench.dtypes import BF16, Array, DType
from rapt._cli.bench.inputs import Form, Inputs, plausible_forms, visible_keys
from rapt._cli.bench.shapes import Shape
from rapt._cli.bench.variants import Dialect
from rapt._cli.text import one_line

_KERNELS = {"sdpa-flash": SDPBackend.FLASH_ATTENTION, "sdpa-cudnn": SDPBackend.CUDNN_ATTENTION}


@contextmanager
def allocating() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MemoryError(one_line(error)) from error


def to_tensor(array: Array, place: str | torch.device) -> torch.Tensor:
    """A view on the CPU, and elsewhere a copy with the same strides."""
    with allocating():
        return torch.from_numpy(array).to(place)


def wrap(stored: Array, dtype: DType, place: str | torch.device) -> torch.Tensor:
    if dtype is BF16:  # Few of PyTorch's operations take unsigned 16-bit numbers.
        return to_tensor(stored.view(np.int16), place).view(torch.bfloat16)
    return to_tensor(stored, place)


def unwrap(array: torch.Tensor, dtype: DType) -> Array:
    array = array.cpu()
    return (array.view(torch.uint16) if dtype is BF16 else array).numpy()


@contextmanager
def refusals() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError) as error:
        raise RefusedError(one_line(error)) from error


class Tensors:
    name = "PyTorch"
    unwrap = staticmethod(unwrap)

    def __init__(self, threads: int, place: str = CPU) -> None:
        torch.set_num_threads(threads)
        self.device = place
        self.dialect = Dialect(self.place, torch)

    def place(self, array: Array) -> torch.Tensor:
        return to_tensor(array, self.device)

    def wrap(self, stored: Array, dtype: DType) -> torch.Tensor:
        return wrap(stored, dtype, self.device)


class Sdpa:
    """On the kernel of its own choice, or on the one that its name gives and no other."""

    version = str(torch.__version__)

    def __init__(self, name: str, tensors: Tensors) -> None:
        self.name = name
        self._tensors = tensors

    def takes(self, dtype: DType) -> bool:
        return True

    def spellings(self, inputs: Inputs) -> Iterator[Spelling]:
        for form in self.forms(inputs.shape):
            yield Spelling(str(form), partial(self._prepare, inputs, form))

    def forms(self, shape: Shape) -> list[Form]:
        return plausible_forms(shape)

    def bind(self, inputs: Inputs, form: Form) -> Binding:
        # SDPA always takes "bhsd" axes; the layout decides only their order in memory.
        q, k, v = (
            self._tensors.wrap(form.transpose(x), inputs.dtype) for x in inputs.arrange(form)
        )
        options = _mask_options(inputs.shape, q)
        if q.shape[1] != k.shape[1]:
            options["enable_gqa"] = True
        attend = partial(scaled_dot_product_attention, q, k, v, **options)
        if self.name in _KERNELS:
            attend = partial(_on_kernel, _KERNELS[self.name], attend)
        return Binding((q, k, v), attend, form.transpose)

    def refusals(self) -> AbstractContextManager[None]:
        return refusals()

    def _prepare(self, inputs: Inputs, form: Form) -> Call:
        binding = self.bind(inputs, form)

        def output() -> Array:
            with self.refusals():
                result = unwrap(binding.attend(), inputs.dtype)
            return inputs.restore(form, binding.orient(result))

        return Call(binding.attend, output)


def _on_kernel(kernel: SDPBackend, attend: Callable[[], torch.Tensor]) -> torch.Tensor:
    with sdpa_kernel(kernel):
        return attend()


def _mask_options(shape: Shape, q: torch.Tensor) -> dict[str, Any]:
    if not shape.hides_keys:
        return {}
    if shape.q_len == shape.kv_len:
        return {"is_causal": True}
    # `is_causal` aligns top-left. An additive mask spares SDPA converting a bool one at each call.
    hidden = to_tensor(~visible_keys(shape, np.arange(shape.q_len)), q.device)
    return {"attn_mask": q.new_zeros(hidden.shape).masked_fill(hidden, -torch.inf)}
