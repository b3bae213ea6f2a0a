"""What the benchmark asks of a library that it times."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from rapt._cli.bench.dtypes import Array, DType
from rapt._cli.bench.inputs import Form, Inputs
from rapt._cli.bench.shapes import Shape

RAPT = "rapt"  # The contender that the others are peers of.
PLAIN = "rapt-plain"  # Rapt's plain call, against which dropout, pages or key weights are timed.
OWN = (RAPT, PLAIN)

MASK_BLOCK = 128  # The size of the blocks by which a built mask is checked.


class RefusedError(Exception):
    """The library cannot take this problem in this spelling."""


@dataclass(frozen=True)
class Call:
    """One attention call with everything prepared."""

    run: Callable[[], object]  # Exactly what is timed.
    output: Callable[[], object]  # Runs too, and gives the answer that a `check.Judge` takes.


@dataclass(frozen=True)
class Spelling:
    """One way to put a problem to a library.

    Preparing copies the inputs, so it is left until the spelling's turn. Both that and the first
    `Call.output` may raise `RefusedError`.
    """

    name: str
    prepare: Callable[[], Call]


class Contender(Protocol):
    name: str
    version: str

    def takes(self, dtype: DType) -> bool: ...

    def spellings(self, inputs: Inputs) -> Iterator[Spelling]: ...


@runtime_checkable
class MaskBuilder(Protocol):
    """A library that builds block masks.

    An output is a function that says which blocks hold a visible pair. Finding that out can take
    longer than the building, and so is kept out of the first call's time.
    """

    name: str

    def mask_spellings(self, shape: Shape) -> Iterator[Spelling]: ...


@runtime_checkable
class MayStoreScores(Protocol):
    """A library that sits out a shape whose scores would not fit, unless it is vouched for."""

    def has_room(self, workspace_bytes: float) -> bool: ...

    def vouch_for(self, shape: Shape, spelling: str) -> None: ...


@dataclass(frozen=True)
class Binding:
    """q, k and v in a library's own arrays, and its call on them."""

    arrays: tuple[Any, Any, Any]
    attend: Callable[[], Any]
    orient: Callable[[Array], Array]  # From the form's axes to those of these arrays, or back.


@runtime_checkable
class Differentiable(Protocol):
    """A library whose call PyTorch can record."""

    name: str
    version: str

    def forms(self, shape: Shape) -> list[Form]: ...

    def bind(self, inputs: Inputs, form: Form) -> Binding: ...

    def refusals(self) -> AbstractContextManager[None]:
        """Turns the errors by which the library declines a problem into `RefusedError`."""
