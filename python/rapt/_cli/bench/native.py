"""Rapt as a contender."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Protocol

import numpy as np

import rapt
from rapt._cli.bench.contender import MASK_BLOCK, RAPT, Binding, Call, Spelling
from rapt._cli.bench.dtypes import BF16, Array, DType
from rapt._cli.bench.inputs import LAYOUTS, Form, Inputs
from rapt._cli.bench.shapes import Shape
from rapt._cli.bench.variants import Dialect


class Arrays(Protocol):
    """An array library: stored arrays in its own type and on its device, and back."""

    name: str
    dialect: Dialect

    def place(self, array: Array) -> Any:
        """An array of a type that NumPy has, such as a page table."""

    def wrap(self, stored: Array, dtype: DType) -> Any: ...

    def unwrap(self, array: Any, dtype: DType) -> Array: ...


class NumPyArrays:
    name = "NumPy"
    dialect = Dialect(rapt.table, np)

    def place(self, array: Array) -> Array:
        return array

    def wrap(self, stored: Array, dtype: DType) -> Array:
        if dtype is not BF16:
            return stored
        import ml_dtypes

        view: Array = stored.view(ml_dtypes.bfloat16)
        return view

    def unwrap(self, array: Array, dtype: DType) -> Array:
        return array.view(np.uint16) if dtype is BF16 else array


class Rapt:
    version = rapt.__version__

    def __init__(
        self, arrays: Arrays, backend: str | None, name: str = RAPT, **options: Any
    ) -> None:
        self.name = name
        self.arrays = arrays
        self.backend = backend
        self._options = options

    def variant(self, name: str = RAPT, **options: Any) -> "Rapt":
        """The same contender, with further options for `rapt.attention`."""
        return Rapt(self.arrays, self.backend, name, **options)

    def takes(self, dtype: DType) -> bool:
        return True

    def spellings(self, inputs: Inputs) -> Iterator[Spelling]:
        for form in self.forms(inputs.shape):
            yield Spelling(str(form), partial(self._prepare, inputs, form))

    def forms(self, shape: Shape) -> list[Form]:
        return [Form(layout) for layout in LAYOUTS]

    def bind(self, inputs: Inputs, form: Form) -> Binding:
        q, k, v = (self.arrays.wrap(array, inputs.dtype) for array in inputs.arrange(form))
        # Defaults are left out, as they are for the peers: a tiny call would show their cost.
        chosen = {"causal": inputs.shape.causal, "backend": self.backend}
        options = {name: value for name, value in chosen.items() if value} | self._options
        if inputs.shape.variant is not None:
            mask = self.mask_builder(inputs.shape)()
            options["mask"] = mask if isinstance(q, np.ndarray) else mask.to(q.device)
            options["score_mod"] = inputs.shape.functions(self.arrays.dialect).score
        attend = partial(rapt.attention, q, k, v, layout=form.layout, **options)
        return Binding((q, k, v), attend, orient=lambda array: array)

    def mask_builder(self, shape: Shape) -> Callable[[], rapt.BlockMask]:
        mask = shape.functions(self.arrays.dialect).mask
        return partial(rapt.block_mask, mask, shape.q_len, shape.kv_len)

    def mask_spellings(self, shape: Shape) -> Iterator[Spelling]:
        build = self.mask_builder(shape)

        def output() -> Callable[[], Array]:
            mask = build()
            return lambda: mask.blocks(MASK_BLOCK)[0, 0] != 0

        yield Spelling("block_mask", lambda: Call(build, output))

    def refusals(self) -> AbstractContextManager[None]:
        return nullcontext()  # An error of Rapt's ends the run.

    def backend_for(self, inputs: Inputs) -> str:
        """The back end that serves these inputs. Raises `rapt.Error` if none does."""
        q, k, v = (self.arrays.wrap(x, inputs.dtype) for x in (inputs.q, inputs.k, inputs.v))
        causal = inputs.shape.causal
        return rapt.explain(q, k, v, layout="bhsd", causal=causal, backend=self.backend).backend

    def _prepare(self, inputs: Inputs, form: Form) -> Call:
        run = self.bind(inputs, form).attend
        return Call(run, lambda: inputs.restore(form, self.arrays.unwrap(run(), inputs.dtype)))
