"""The memory that training needs, measured in a process that has done nothing else."""

import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import rapt
from rapt._cli.bench.dtypes import DType
from rapt._cli.bench.shapes import Shape

# glibc then returns each large block to the system when it is freed. Otherwise the call could
# reuse memory that is still resident from making the inputs, and seem to need none.
_ALLOCATOR_SETTINGS = {"MALLOC_MMAP_THRESHOLD_": str(2**16)}


@dataclass(frozen=True)
class MemoryResult:
    """Peak resident memory beyond the inputs, the output and the gradients."""

    shape: Shape
    dtype: str
    backend: str
    forward_bytes: int
    backward_bytes: int  # What the forward pass saved for it included.
    fault: str | None  # What is wrong with the gradients, if anything.


def measure_memory(shape: Shape, dtype: DType, backend: str | None) -> MemoryResult:
    request = {"sizes": asdict(shape), "dtype_name": dtype.name, "backend": backend}
    return MemoryResult(shape, dtype.name, **run_child("memory_child", shape, request))


def run_child(module: str, shape: Shape, request: dict[str, Any]) -> Any:
    """What the `measure` of that module returns in a new process, given the thread count too."""
    request = {**request, "threads": rapt.get_num_threads()}
    child = subprocess.run(
        [sys.executable, "-m", f"{__package__}.{module}", json.dumps(request)],
        env=os.environ | _ALLOCATOR_SETTINGS,
        capture_output=True,
        text=True,
        check=False,
    )
    if child.returncode != 0:
        reason = child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}"
        raise rapt.Error(f"measuring the memory of '{shape.name}' failed: {reason}")
    return json.loads(child.stdout)


def restart_peak() -> int:
    """Lower the recorded peak to the present size, and return that."""
    Path("/proc/self/clear_refs").write_text("5")
    return peak_bytes()


def peak_bytes() -> int:
    kibibytes = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return int(kibibytes) * 1024
