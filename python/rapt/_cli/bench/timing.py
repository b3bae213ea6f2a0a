"""Timing calls fairly in one process, on a machine whose speed drifts."""

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

_Key = TypeVar("_Key")

TURN_SECONDS = 0.05
# Waking an idle core takes milliseconds in a virtual machine, which shows in any shorter call.
_LONG_CALL_SECONDS = 0.25
# The system may bring other threads' CPU time up to date only at its tick, every 10 ms at worst.
_IDLE_WINDOW_SECONDS = 0.012
# Beyond the 200 ms that LLVM's OpenMP runtime spins for.
_IDLE_PATIENCE_SECONDS = 1.0


@dataclass(frozen=True)
class Samples:
    median: float
    spread: float  # The interquartile range over the median.
    values: list[float]

    @classmethod
    def of(cls, values: Sequence[float]) -> "Samples":
        low, median, high = statistics.quantiles(values, n=4, method="inclusive")
        return cls(median, (high - low) / median, list(values))


class Timer(Protocol):
    def turn(self, run: Callable[[], object]) -> float:
        """The seconds that one call takes."""


class Stopwatch:
    """Gives each contender the cores to itself, and leaves its thread settings alone.

    A pool's threads spin for a while after a call. That speeds up their owner's next call and slows
    down anyone else's, so a turn starts once they sleep. Unless its first call is long, that call
    only wakes the owner's threads, and the following ones count.
    """

    def __init__(self) -> None:
        self.met_endless_spinning = False

    def wait_for_idle_threads(self) -> None:
        if self.met_endless_spinning:
            return
        deadline = time.perf_counter() + _IDLE_PATIENCE_SECONDS
        while _other_threads_are_busy():
            if time.perf_counter() > deadline:
                self.met_endless_spinning = True
                return

    def turn(self, run: Callable[[], object]) -> float:
        self.wait_for_idle_threads()
        first = _time(run)
        if first >= _LONG_CALL_SECONDS:
            return first
        deadline = time.perf_counter() + TURN_SECONDS
        times = [_time(run)]
        while time.perf_counter() < deadline:
            times.append(_time(run))
        return statistics.median(times)

    def probe(self, measure: Callable[[], float]) -> float:
        """The result of a measurement that times itself."""
        self.wait_for_idle_threads()
        start = time.perf_counter()
        first = measure()
        return first if time.perf_counter() - start >= _LONG_CALL_SECONDS else measure()


def interleave(
    measurements: Mapping[_Key, Callable[[], float]], *, seconds: float, min_rounds: int
) -> dict[_Key, list[float]]:
    """Take every measurement once a round, until both the time and the rounds are used up."""
    values: dict[_Key, list[float]] = {key: [] for key in measurements}
    order = list(measurements)
    generator = random.Random(0)
    deadline = time.perf_counter() + seconds
    rounds = 0
    while rounds < min_rounds or time.perf_counter() < deadline:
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
