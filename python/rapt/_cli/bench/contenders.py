"""What the benchmark asks of a library that it times, and Rapt as such a library."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import rapt
from rapt._cli import system
from rapt._cli.bench.check import MASK_BLOCK
from rapt._cli.bench.inputs import BHSD, BSHD, Form, Inputs, aligned_copy, in_pages, plausible_forms
from rapt._cli.bench.problems import Array, Dialect, DType, Shape
from rapt._cli.text import one_line

RAPT = "rapt"
PLAIN = "rapt-plain"  # Rapt's nearest plain call, for work that adds something to it.

_PAGE_SIZE = 16


class RefusedError(Exception):
    """The library cannot take this problem in this spelling."""


class Call(NamedTuple):
    run: Callable[[], Any]  # Exactly what is timed.
    answer: Callable[[], Any]  # Runs the call too, and gives what its judge takes.


# The ways to put a problem to a library, by name. Preparing a call copies the inputs, so it waits
# for the spelling's turn. Both the preparing and the first answer may raise `RefusedError`.
Spellings = dict[str, Callable[[], Call]]


class Binding(NamedTuple):
    """q, k and v in a library's own arrays, and its function of them."""

    arrays: list[Any]
    function: Callable[..., Any]
    axes: Form  # The order of the axes of those arrays, which need not be their order in memory.

    @property
    def attend(self) -> Callable[[], Any]:
        return partial(self.function, *self.arrays)


class Arrays:
    """Turns stored arrays into those of an array library, and back. This class serves NumPy."""

    name = "NumPy"
    dialect = Dialect(rapt.table, np)

    def place(self, array: Array) -> Any:
        """Takes an array of a type that NumPy has, such as a page table."""
        return array

    def wrap(self, stored: Array, dtype: DType) -> Any:
        if dtype is not DType.bf16:
            return stored
        import ml_dtypes

        return stored.view(ml_dtypes.bfloat16)

    def unwrap(self, array: Any, dtype: DType) -> Array:
        return np.asarray(array.view(np.uint16) if dtype is DType.bf16 else array)


class Contender:
    """A library that is timed. It defines `bind`, or else spellings of its own."""

    dtypes = tuple(DType)
    may_store_scores = False
    refuses_with: tuple[type[Exception], ...] = ()  # Any other error ends the run.
    forms = staticmethod(plausible_forms)

    def __init__(self, name: str, version: str, arrays: Arrays) -> None:
        self.name, self.version, self.arrays = name, version, arrays
        self.known_to_fit: set[tuple[Shape, str]] = set()  # These spellings need no `has_room`.

    def bind(self, inputs: Inputs, form: Form) -> Binding:
        raise NotImplementedError

    def spellings(self, inputs: Inputs) -> Spellings:
        return self.in_each_form(self._forward, inputs)

    def mask_spellings(self, shape: Shape) -> Spellings:
        return {}

    def has_room(self, workspace_bytes: float) -> bool:
        """A pool may grow by doubling and never shrink, so it gets a quarter of the memory."""
        return not self.may_store_scores or workspace_bytes <= system.memory_bytes() / 4

    def require_room(self, shape: Shape, spelling: str) -> None:
        """Which operators store every score varies by release, and an overrun is killed."""
        if not (self.has_room(shape.score_bytes) or (shape, spelling) in self.known_to_fit):
            raise RefusedError(f"it may store all {shape.score_bytes / 1e9:.1f} GB of scores")

    def in_each_form(self, prepare: Callable[[Inputs, Form], Call], inputs: Inputs) -> Spellings:
        return {str(form): partial(prepare, inputs, form) for form in self.forms(inputs.shape)}

    @contextmanager
    def refusals(self) -> Iterator[None]:
        try:
            yield
        except self.refuses_with as error:
            raise RefusedError(one_line(error)) from error

    def call(self, run: Callable[[], Any], inputs: Inputs, axes: Form) -> Call:
        """A call whose answer is the output that `run` returns, with its axes in that order."""

        def answer() -> Array:
            with self.refusals():
                output = self.arrays.unwrap(run(), inputs.dtype)
            return inputs.restore(axes.transpose(output))

        return Call(run, answer)

    def _forward(self, inputs: Inputs, form: Form) -> Call:
        binding = self.bind(inputs, form)
        return self.call(binding.attend, inputs, binding.axes)


class Rapt(Contender):
    def __init__(self, arrays: Arrays, backend: str | None, **options: Any) -> None:
        super().__init__(RAPT, rapt.__version__, arrays)
        self.backend, self._options = backend, options

    @staticmethod
    def forms(shape: Shape) -> list[Form]:
        return [BSHD, BHSD]

    def bind(self, inputs: Inputs, form: Form) -> Binding:
        q, k, v = (self.arrays.wrap(array, inputs.dtype) for array in inputs.arrange(form))
        options = self._settings(inputs, form) | self._options
        if inputs.shape.variant:
            mask = self._mask_builder(inputs.shape)()
            options["mask"] = mask if isinstance(q, np.ndarray) else mask.to(q.device)
            options["score_mod"] = inputs.shape.functions(self.arrays.dialect)[1]
        return Binding([q, k, v], partial(rapt.attention, **options), form)

    def backend_for(self, inputs: Inputs) -> str:
        """The back end that serves these inputs. Raises `rapt.Error` if none does."""
        q, k, v = (self.arrays.wrap(x, inputs.dtype) for x in (inputs.q, inputs.k, inputs.v))
        return rapt.explain(q, k, v, **self._settings(inputs, BHSD)).backend

    def mask_spellings(self, shape: Shape) -> Spellings:
        build = self._mask_builder(shape)

        def answer() -> Callable[[], Array]:
            mask = build()
            return lambda: mask.blocks(MASK_BLOCK)[0, 0] != 0

        return {"block_mask": lambda: Call(build, answer)}

    def key_weights_spellings(self, inputs: Inputs) -> Spellings:
        return self.in_each_form(self._key_weights, inputs)

    def paged_spellings(self, inputs: Inputs) -> Spellings:
        return {f"{BHSD}, shuffled pages of {_PAGE_SIZE}": partial(self._paged, inputs)}

    def _settings(self, inputs: Inputs, form: Form) -> dict[str, Any]:
        """Defaults are left out, as they are for the peers: a tiny call would show their cost."""
        settings = {"layout": form.layout, "causal": inputs.shape.causal, "backend": self.backend}
        return {name: value for name, value in settings.items() if value}

    def _mask_builder(self, shape: Shape) -> Callable[[], rapt.BlockMask]:
        mask, _ = shape.functions(self.arrays.dialect)
        return partial(rapt.block_mask, mask, shape.q_len, shape.kv_len)

    def _key_weights(self, inputs: Inputs, form: Form) -> Call:
        q, k = (self.arrays.wrap(array, inputs.dtype) for array in inputs.arrange(form)[:2])
        run = partial(rapt.key_weights, q, k, **self._settings(inputs, form))
        return Call(run, lambda: self.arrays.unwrap(run(), DType.fp32))

    def _paged(self, inputs: Inputs) -> Call:
        """In "bhsd", each head's part of a page is one run of memory."""
        shape = inputs.shape
        pages = shape.batch * -(-shape.kv_len // _PAGE_SIZE)
        table = np.random.default_rng(0).permutation(pages).reshape(shape.batch, -1)
        arrays = (
            aligned_copy(inputs.q),
            *(in_pages(x, table, _PAGE_SIZE) for x in (inputs.k, inputs.v)),
        )
        run = partial(
            rapt.attention_cached,
            *(self.arrays.wrap(array, inputs.dtype) for array in arrays),
            kv_lengths=self.arrays.place(np.full(shape.batch, shape.kv_len)),
            page_table=self.arrays.place(table),
            **self._settings(inputs, BHSD),
        )
        return self.call(run, inputs, BHSD)
