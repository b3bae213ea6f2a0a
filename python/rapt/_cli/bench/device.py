"""Where the calls run, which decides how they are timed and what limits them."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from rapt._cli import machine as _machine
from rapt._cli import system
from rapt._cli.bench.dtypes import BF16, DType
from rapt._cli.bench.shapes import Shape
from rapt._cli.bench.timing import Stopwatch, Timer
from rapt._cli.bench.work import FORWARD

CPU, CUDA = "cpu", "cuda"

# Traffic of this many times the caches leaves nothing there of what came before.
CACHES_TO_OVERFLOW = 3


class Device(Protocol):
    place: str  # PyTorch's name for it.
    gpu_name: str | None

    @property
    def timer(self) -> Timer: ...

    def wait(self) -> None:
        """Until every call so far has run."""

    def measure_peak(self) -> float:
        """In FLOP/s."""

    def other_peaks(self) -> dict[DType, Callable[[], float]]:
        """The same for each type that has instructions of its own."""

    def measure_bandwidth(self) -> float:
        """In bytes per second."""

    def input_sets(self, shape: Shape, dtype: DType) -> int:
        """How many copies of the inputs the calls go round, as they would a model's layers."""

    def notes(self) -> list[str]:
        """What has cast doubt on the times so far."""


class Processor:
    place = CPU
    gpu_name: str | None = None

    def __init__(self) -> None:
        self.timer = Stopwatch()

    def wait(self) -> None:
        """A call has run by the time that it returns."""

    def measure_peak(self) -> float:
        return self.timer.probe(_machine.measure_peak)

    def other_peaks(self) -> dict[DType, Callable[[], float]]:
        if not _machine.multiplies_bfloat16():
            return {}
        return {BF16: partial(self.timer.probe, _machine.measure_bfloat16_peak)}

    def measure_bandwidth(self) -> float:
        return self.timer.probe(_machine.measure_bandwidth)

    def input_sets(self, shape: Shape, dtype: DType) -> int:
        if not shape.from_memory:
            return 1
        wanted_bytes = CACHES_TO_OVERFLOW * system.cache_bytes()
        return -(-wanted_bytes // FORWARD.traffic_bytes(shape, dtype))

    def notes(self) -> list[str]:
        if not self.timer.met_endless_spinning:
            return []
        return [
            "Some threads never went idle, and may have slowed the other contenders down. "
            "OMP_WAIT_POLICY=active is one cause."
        ]
