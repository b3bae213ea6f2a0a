"""What the benchmark asks of a library that it times."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from rapt._cli.bench.dtypes import Array, DType
from rapt._cli.bench.inputs import Inputs

RAPT = "rapt"  # The contender that the others are peers of.


class RefusedError(Exception):
    """The library cannot take this problem in this spelling."""


@dataclass(frozen=True)
class Call:
    """One attention call with everything prepared."""

    run: Callable[[], object]  # Exactly what is timed.
    output: Callable[[], Array]  # Runs too, and answers as `Inputs.restore` does.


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
