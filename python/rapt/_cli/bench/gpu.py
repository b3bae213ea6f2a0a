"""Timing calls on a GPU, where they return before they have run. This module imports PyTorch."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rapt._cli.arguments import UsageError
from rapt._cli.bench import timing
from rapt._cli.bench.problems import DType, Shape
from rapt._cli.bench.pytorch import allocating

# Both sizes are large enough that the start and the tail of the kernel do not show.
PRODUCT_SIZE = 8192
COPIED_BYTES = 2**29

_CYCLES_PER_SECOND = 3e9  # No GPU's clock is faster, so a stall lasts as long as was asked.
_MOST_CALLS = 16  # The driver blocks the host once about a thousand launches and events wait.
_BOOKKEEPING_SECONDS = 1e-4  # The host needs less to queue the marks and the eviction of a call.
_HEAD_STARTS = (2, 8)  # Each attempt stalls for this multiple of the time to queue its calls.


class Queue:
    """PyTorch's current stream on its current GPU: all that is asked of `torch.cuda`."""

    place = timing.CUDA

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            reason = "finds none" if torch.version.cuda else "was built without CUDA"
            raise UsageError(
                f"--device cuda needs an NVIDIA GPU, and PyTorch {torch.__version__} {reason}; "
                "'rapt doctor' reports on the driver"
            )
        properties = torch.cuda.get_device_properties(torch.cuda.current_device())
        self.gpu_name: str = properties.name
        self.cache_bytes: int = properties.L2_cache_size

    def wait(self) -> None:
        torch.cuda.synchronize()

    def stall(self, seconds: float) -> None:
        torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))  # type: ignore[no-untyped-call]

    def mark(self) -> Any:
        """Queues a reading of the GPU's clock."""
        event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record()
        return event

    def has_passed(self, mark: Any) -> bool:
        return bool(mark.query())

    def seconds_between(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end)) / 1e3


class Gpu:
    """Gives the GPU's own time for a call that finds nothing in the cache.

    A small kernel runs in less time than Python takes to launch it, so marks around it would time
    the host. The GPU is therefore stalled while a turn's calls are queued. Unlike replaying a CUDA
    graph, that works for any call, a backward pass over a recorded graph included.
    """

    doubt: str | None = None

    def __init__(self, queue: Queue) -> None:
        self._queue, self.place = queue, queue.place
        self.gpu_name: str | None = queue.gpu_name
        with allocating():
            size = timing.CACHES_TO_OVERFLOW * queue.cache_bytes // 4
            # Eviction only reads: written lines would be written back during the timed call.
            self.evict: Callable[[], object] = torch.zeros(size, device=self.place).sum

    def wait(self) -> None:
        self._queue.wait()

    def turn(self, run: Callable[[], object]) -> float:
        self.wait()
        start = time.perf_counter()
        run()
        launch_seconds = time.perf_counter() - start + _BOOKKEEPING_SECONDS
        self.wait()
        whole_seconds = time.perf_counter() - start + _BOOKKEEPING_SECONDS
        calls = min(1 + int(timing.TURN_SECONDS / whole_seconds), _MOST_CALLS)

        for head_start in _HEAD_STARTS:
            self._queue.stall(head_start * calls * launch_seconds)
            marks = [self._queue_call(run) for _ in range(calls)]
            self.wait()
            times = [(self._queue.seconds_between(*pair), is_late) for pair, is_late in marks]
            if in_time := [seconds for seconds, is_late in times if not is_late]:
                return statistics.median(in_time)
        self.doubt = (
            "The GPU caught up with some calls while they were being queued, so their times "
            "include the host's. A call that synchronises is one cause, and RAPT_DEBUG=1 another."
        )
        return statistics.median(seconds for seconds, _ in times)

    def peaks(self) -> dict[DType | None, timing.Measurement]:
        return {None: self._measure_peak}

    def measure_bandwidth(self) -> float:
        """Times a copy, and counts both the bytes read and those written."""
        with allocating():
            source, target = torch.randn(2, COPIED_BYTES // 4, device=self.place)
            return 2 * COPIED_BYTES / self.turn(partial(target.copy_, source))

    def input_sets(self, shape: Shape, dtype: DType) -> int:
        return 1  # A turn empties the cache itself.

    def _measure_peak(self) -> float:
        """Times a product in fp16, which all tensor cores take. Zeros draw too little power."""
        with allocating():
            a, b = torch.randn(2, PRODUCT_SIZE, PRODUCT_SIZE, dtype=torch.half, device=self.place)
            return 2 * PRODUCT_SIZE**3 / self.turn(partial(torch.mm, a, b.T))

    def _queue_call(self, run: Callable[[], object]) -> tuple[tuple[Any, Any], bool]:
        """The marks around a call, and whether the GPU reached it before it was wholly queued."""
        self.evict()
        start = self._queue.mark()
        run()
        end = self._queue.mark()
        return (start, end), self._queue.has_passed(start)
