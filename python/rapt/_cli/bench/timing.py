"""Timing calls fairly in one process, on a machine whose speed drifts."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

from rapt._cli import machine, system
from rapt._cli.bench.problems import FORWARD, DType, Shape

CPU, CUDA = "cpu", "cuda"
TURN_SECONDS = 0.05
# Traffic of this many times the caches leaves nothing there of what came before.
CACHES_TO_OVERFLOW = 3

# Waking an idle core takes milliseconds in a virtual machine, which shows in any shorter call.
_LONG_CALL_SECONDS = 0.25
# The system may bring other threads' CPU time up to date only at its tick, every 10 ms at worst.
_IDLE_WINDOW_SECONDS = 0.012
_IDLE_PATIENCE_SECONDS = 1.0  # LLVM's OpenMP runtime spins for 200 ms.

Measurement = Callable[[], float]


class Device(Protocol):
    """Where the calls run, which decides how they are timed and what limits them."""

    place: str  # PyTorch's name for the device.
    gpu_name: str | None
    doubt: str | None  # What has cast doubt on the times so far.

    def wait(self) -> None:
        """Returns once every call so far has run."""

    def turn(self, run: Callable[[], object]) -> float:
        """The seconds that one call takes."""

    def peaks(self) -> dict[DType | None, Measurement]:
        """The FLOP/s of each type that has instructions of its own, and under None of the rest."""

    def measure_bandwidth(self) -> float:
        """The bytes that memory moves in a second."""

    def input_sets(self, shape: Shape, dtype: DType) -> int:
        """How many copies of the inputs the calls go round, as they would a model's layers."""


class Processor:
    """Gives each contender the cores to itself, and leaves its thread settings alone.

    A pool's threads spin for a while after a call. That speeds up their owner's next call and slows
    down anyone else's, so a turn starts once they sleep. Unless its first call is long, that call
    only wakes the owner's threads, and the following ones count.
    """

    place = CPU
    gpu_name: str | None = None
    doubt: str | None = None

    def wait(self) -> None:
        """A call has run by the time that it returns."""

    def turn(self, run: Callable[[], object]) -> float:
        self._wait_for_idle_threads()
        first = _time(run)
        if first >= _LONG_CALL_SECONDS:
            return first
        deadline = time.perf_counter() + TURN_SECONDS
        times = [_time(run)]
        while time.perf_counter() < deadline:
            times.append(_time(run))
        return statistics.median(times)

    def probe(self, measure: Measurement) -> float:
        """A turn for a measurement that times itself."""
        self._wait_for_idle_threads()
        start = time.perf_counter()
        first = measure()
        return first if time.perf_counter() - start >= _LONG_CALL_SECONDS else measure()

    def peaks(self) -> dict[DType | None, Measurement]:
        peaks: dict[DType | None, Measurement] = {None: partial(self.probe, machine.measure_peak)}
        if machine.multiplies_bfloat16():
            peaks[DType.bf16] = partial(self.probe, machine.measure_bfloat16_peak)
        return peaks

    def measure_bandwidth(self) -> float:
        return self.probe(machine.measure_bandwidth)

    def input_sets(self, shape: Shape, dtype: DType) -> int:
        if not shape.from_memory:
            return 1
        return -(-CACHES_TO_OVERFLOW * system.cache_bytes() // FORWARD.traffic_bytes(shape, dtype))

    def _wait_for_idle_threads(self) -> None:
        deadline = time.perf_counter() + _IDLE_PATIENCE_SECONDS
        while not self.doubt and _other_threads_are_busy():
            if time.perf_counter() > deadline:
                self.doubt = (
                    "Some threads never went idle, and may have slowed the other contenders down. "
                    "OMP_WAIT_POLICY=active is one cause."
                )


def interleave(
    measurements: Mapping[Any, Measurement], *, seconds: float, min_rounds: int
) -> dict[Any, list[float]]:
    """Take every measurement once a round, until both the time and the rounds are used up."""
    values: dict[Any, list[float]] = {key: [] for key in measurements}
    order = list(measurements)
    generator = random.Random(0)
    deadline = time.perf_counter() + seconds
    rounds = 0
    while order and (rounds < min_rounds or time.perf_counter() < deadline):
        generator.shuffle(order)  # No one always inherits the same neighbour's heat and caches.
        for key in order:
            values[key].append(measurements[key]())
        rounds += 1
    return values


def _time(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _other_threads_are_busy() -> bool:
    before = time.process_time() - time.thread_time()
    time.sleep(_IDLE_WINDOW_SECONDS)
    used = time.process_time() - time.thread_time() - before
    return used > _IDLE_WINDOW_SECONDS / 20
