"""The memory that training needs, measured in a process that has done nothing else."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from rapt._cli.bench.children import run_child
from rapt._cli.bench.dtypes import DType
from rapt._cli.bench.shapes import Shape

# glibc then returns each large block to the system when it is freed. Otherwise the call could
# reuse memory that is still resident from making the inputs, and seem to need none.
ALLOCATOR_SETTINGS = {"MALLOC_MMAP_THRESHOLD_": str(2**16)}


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
    return MemoryResult(shape, dtype.name, **measure_apart("memory_child", shape, request))


def measure_apart(module: str, shape: Shape, request: dict[str, Any]) -> Any:
    return run_child(module, f"the memory of '{shape.name}'", request, ALLOCATOR_SETTINGS)


def restart_peak() -> int:
    """Lower the recorded peak to the present size, and return that."""
    Path("/proc/self/clear_refs").write_text("5")
    return peak_bytes()


def peak_bytes() -> int:
    return status_bytes("VmHWM")


def status_bytes(field: str) -> int:
    kibibytes = Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]
    return int(kibibytes) * 1024
