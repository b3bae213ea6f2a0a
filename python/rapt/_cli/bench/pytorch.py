"""PyTorch's `scaled_dot_product_attention` as a peer. Importing this module imports PyTorch."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from rapt._cli.bench.contender import Binding, Call, RefusedError, Spelling
from rapt._cli.bench.dtypes import BF16, Array, DType
from rapt._cli.bench.inputs import Form, Inputs, plausible_forms, visible_keys
from rapt._cli.bench.shapes import Shape
from rapt._cli.bench.variants import Dialect
from rapt._cli.text import one_line


def wrap(stored: Array, dtype: DType) -> torch.Tensor:
    tensor = torch.from_numpy(stored)
    return tensor.view(torch.bfloat16) if dtype is BF16 else tensor


def unwrap(array: torch.Tensor, dtype: DType) -> Array:
    return (array.view(torch.uint16) if dtype is BF16 else array).numpy()


@contextmanager
def refusals() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError) as error:
        raise RefusedError(one_line(error)) from error


class Tensors:
    name = "PyTorch"
    dialect = Dialect(torch.from_numpy, torch)
    wrap = staticmethod(wrap)
    unwrap = staticmethod(unwrap)

    def __init__(self, threads: int) -> None:
        torch.set_num_threads(threads)


class Sdpa:
    name = "sdpa"
    version = str(torch.__version__)

    def __init__(self, threads: int) -> None:
        torch.set_num_threads(threads)

    def takes(self, dtype: DType) -> bool:
        return True

    def spellings(self, inputs: Inputs) -> Iterator[Spelling]:
        for form in self.forms(inputs.shape):
            yield Spelling(str(form), partial(self._prepare, inputs, form))

    def forms(self, shape: Shape) -> list[Form]:
        return plausible_forms(shape)

    def bind(self, inputs: Inputs, form: Form) -> Binding:
        # SDPA always takes "bhsd" axes; the layout decides only their order in memory.
        q, k, v = (wrap(form.transpose(array), inputs.dtype) for array in inputs.arrange(form))
        options = _mask_options(inputs.shape, q.dtype)
        if q.shape[1] != k.shape[1]:
            options["enable_gqa"] = True
        attend = partial(scaled_dot_product_attention, q, k, v, **options)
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


def _mask_options(shape: Shape, dtype: torch.dtype) -> dict[str, Any]:
    if not shape.hides_keys:
        return {}
    if shape.q_len == shape.kv_len:
        return {"is_causal": True}
    # `is_causal` aligns top-left. An additive mask spares SDPA converting a bool one at each call.
    hidden = torch.from_numpy(~visible_keys(shape, np.arange(shape.q_len)))
    return {"attn_mask": torch.zeros(hidden.shape, dtype=dtype).masked_fill(hidden, -torch.inf)}
