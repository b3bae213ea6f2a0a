"""The GPU that a child process works on: a real one, or in a rehearsal the stand-in driver's."""

import importlib
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch

import rapt
from on_gpu import ROOT, stand_in_settings
from rapt._cli.bench.gpu import Gpu, Queue


def from_tests(module: str) -> Any:
    """Imports a helper of the tests. Only a child may, since those helpers start the driver."""
    sys.path.extend({str(ROOT / "tests/python"), str(ROOT / "tests/python/cuda")} - set(sys.path))
    return importlib.import_module(module)


class Machine:
    """PyTorch's GPU, whose tensors Rapt takes as they are."""

    place = "cuda"  # Where PyTorch draws the inputs and runs the peers.
    is_rehearsal = False

    def lend(self, tensor: torch.Tensor) -> Any:
        """An array on the GPU, for Rapt."""
        return tensor

    def read(self, array: Any) -> torch.Tensor:
        """What such an array holds, in PyTorch's place."""
        return torch.as_tensor(array)

    def stopwatch(self) -> Gpu:
        return Gpu(Queue())


class _EmulatedQueue(Queue):
    """The stand-in runs its work when something waits for it, so the host's clock times it."""

    def __init__(self) -> None:
        self.place, self.gpu_name, self.cache_bytes = "cpu", "stand-in", 0

    def wait(self) -> None:
        rapt.check()

    def stall(self, seconds: float) -> None:
        """The stand-in is always behind the host."""

    def mark(self) -> float:
        self.wait()
        return time.perf_counter()

    def has_passed(self, mark: float) -> bool:
        return False

    def seconds_between(self, start: float, end: float) -> float:
        return end - start


class _StandIn(Machine):
    place = "cpu"
    is_rehearsal = True

    def lend(self, tensor: torch.Tensor) -> Any:
        return from_tests("stand_in").GpuArray(tensor)

    def read(self, array: Any) -> torch.Tensor:
        return torch.as_tensor(array.fetch())

    def stopwatch(self) -> Gpu:
        return Gpu(_EmulatedQueue())


def open_machine(stand_in: Path | None) -> Machine:
    """This must come before the process's first use of a GPU."""
    torch.set_num_threads(1)  # There is a child on every core.
    if stand_in is None:
        return Machine()
    os.environ.update(stand_in_settings(stand_in))
    return _StandIn()
