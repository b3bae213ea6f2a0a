"""All that the benchmark asks of `torch.cuda`. Importing this module imports PyTorch."""

from typing import Any

import torch

from rapt._cli.arguments import UsageError
from rapt._cli.bench.device import CUDA

# No GPU's clock is faster, so a stall lasts at least as long as was asked.
_CYCLES_PER_SECOND = 3e9


class Queue:
    """PyTorch's current stream on its current GPU."""

    place = CUDA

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
        event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record()
        return event

    def has_passed(self, mark: Any) -> bool:
        return bool(mark.query())

    def seconds_between(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end)) / 1e3
