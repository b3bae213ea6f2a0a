"""The cost of Rapt's first calls, in new processes: with no compiled kernels, and with them."""

import tempfile
from dataclasses import asdict, dataclass

from rapt._cli.bench.children import run_child
from rapt._cli.bench.dtypes import DType
from rapt._cli.bench.shapes import Shape


@dataclass(frozen=True)
class FirstCalls:
    """Seconds on the host's clock, each until the output is complete."""

    opening: (
        float  # The process's first call, of another variant. It loads and checks the back end.
    )
    new_variant: float  # The shape's first call.
    repeated: float  # Its second.


@dataclass(frozen=True)
class FirstCallResult:
    shape: Shape
    dtype: str
    backend: str
    cold: FirstCalls
    from_disk: FirstCalls
    fault: str | None  # What is wrong with either process's output, if anything.


def measure_first_call(
    shape: Shape, dtype: DType, backend: str | None, place: str
) -> FirstCallResult:
    request = {"sizes": asdict(shape), "dtype_name": dtype.name, "backend": backend, "place": place}
    with tempfile.TemporaryDirectory(prefix="rapt-bench-") as folder:
        # NVRTC may keep its own results in the driver's cache, and would then never be cold.
        settings = {"RAPT_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
        cold, from_disk = (
            run_child("first_call_child", f"the first call of '{shape.name}'", request, settings)
            for _ in range(2)
        )
    return FirstCallResult(
        shape,
        dtype.name,
        cold["backend"],
        cold=FirstCalls(*cold["seconds"]),
        from_disk=FirstCalls(*from_disk["seconds"]),
        fault=cold["fault"] or from_disk["fault"],
    )
