"""A GPU as the device. Importing this module imports PyTorch."""

from collections.abc import Callable
from functools import partial

import torch

from rapt._cli.bench.device import CACHES_TO_OVERFLOW
from rapt._cli.bench.dtypes import DType
from rapt._cli.bench.gpu_timing import GpuStopwatch, Queue
from rapt._cli.bench.pytorch import allocating
from rapt._cli.bench.shapes import Shape

# Both are large enough that the start and the tail of the kernel do not show.
PRODUCT_SIZE = 8192
COPIED_BYTES = 2**29


class Gpu:
    def __init__(self, queue: Queue) -> None:
        self.place = queue.place
        self.gpu_name: str | None = queue.gpu_name
        self._queue = queue
        with allocating():
            filler = torch.zeros(CACHES_TO_OVERFLOW * queue.cache_bytes // 4, device=self.place)
        # By reading: lines that were written would be written back during the timed call.
        self.timer = GpuStopwatch(queue, evict=filler.sum)

    def wait(self) -> None:
        self._queue.wait()

    def measure_peak(self) -> float:
        """Of a product in fp16, which all tensor cores take. Zeros would draw too little power."""
        with allocating():
            a, b = torch.randn(2, PRODUCT_SIZE, PRODUCT_SIZE, dtype=torch.half, device=self.place)
            return 2 * PRODUCT_SIZE**3 / self.timer.turn(partial(torch.mm, a, b.T))

    def other_peaks(self) -> dict[DType, Callable[[], float]]:
        return {}

    def measure_bandwidth(self) -> float:
        """Of a copy, counting the bytes read and those written."""
        with allocating():
            source, target = torch.randn(2, COPIED_BYTES // 4, device=self.place)
            return 2 * COPIED_BYTES / self.timer.turn(partial(target.copy_, source))

    def input_sets(self, shape: Shape, dtype: DType) -> int:
        return 1  # The timer empties the cache itself.

    def notes(self) -> list[str]:
        if not self.timer.timed_the_host:
            return []
        return [
            "The GPU caught up with some calls while they were being queued, so their times "
            "include the host's. A call that synchronises is one cause, and RAPT_DEBUG=1 another."
        ]
