"""Timing calls that return before they have run."""

import statistics
import time
from collections.abc import Callable
from typing import Any, Protocol

from rapt._cli.bench import timing

# The driver blocks the host once about a thousand launches and events are waiting.
_MOST_CALLS = 16
# A generous guess at the host's time to queue the marks and the eviction around one call.
_BOOKKEEPING_SECONDS = 1e-4
# The stall of each attempt, as a multiple of the time that queuing the calls should take.
_HEAD_STARTS = (2, 8)


class Queue(Protocol):
    """A GPU's stream of work."""

    place: str  # PyTorch's name for the GPU.
    gpu_name: str
    cache_bytes: int

    def wait(self) -> None:
        """Until all that is queued has run."""

    def stall(self, seconds: float) -> None:
        """Queue work that only takes time."""

    def mark(self) -> Any:
        """Queue a reading of the GPU's clock."""

    def has_passed(self, mark: Any) -> bool: ...

    def seconds_between(self, start: Any, end: Any) -> float: ...


class GpuStopwatch:
    """Gives the GPU's own time for a call that finds nothing in the cache.

    A small kernel runs in less time than Python takes to launch it, so marks around it would time
    the host. The GPU is therefore stalled while a turn's calls are queued. Unlike replaying a CUDA
    graph, that works for any call, a backward pass over a recorded graph included.
    """

    def __init__(self, queue: Queue, evict: Callable[[], object]) -> None:
        self.timed_the_host = False
        self._queue = queue
        self._evict = evict

    def turn(self, run: Callable[[], object]) -> float:
        self._queue.wait()
        start = time.perf_counter()
        run()
        launch_seconds = time.perf_counter() - start + _BOOKKEEPING_SECONDS
        self._queue.wait()
        whole_seconds = time.perf_counter() - start + _BOOKKEEPING_SECONDS
        calls = min(1 + int(timing.TURN_SECONDS / whole_seconds), _MOST_CALLS)

        for head_start in _HEAD_STARTS:
            self._queue.stall(head_start * calls * launch_seconds)
            marks = [self._queue_call(run) for _ in range(calls)]
            self._queue.wait()
            if in_time := [pair for pair, is_late in marks if not is_late]:
                return self._median_seconds(in_time)
        self.timed_the_host = True
        return self._median_seconds([pair for pair, _ in marks])

    def _queue_call(self, run: Callable[[], object]) -> tuple[tuple[Any, Any], bool]:
        """The marks around a call, and whether the GPU reached it before it was wholly queued."""
        self._evict()
        start = self._queue.mark()
        run()
        end = self._queue.mark()
        return (start, end), self._queue.has_passed(start)

    def _median_seconds(self, pairs: list[tuple[Any, Any]]) -> float:
        return statistics.median(self._queue.seconds_between(*pair) for pair in pairs)
