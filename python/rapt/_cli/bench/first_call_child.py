"""The process that `first_call` starts: it reads a request from its argument and prints times."""

import json
import sys
import time
from typing import Any

import rapt
from rapt._cli.bench.check import Expected
from rapt._cli.bench.dtypes import DTYPES
from rapt._cli.bench.inputs import Form, make_inputs
from rapt._cli.bench.lineup import assemble, open_device
from rapt._cli.bench.shapes import Shape


def measure(
    sizes: dict[str, Any], dtype_name: str, backend: str | None, place: str, threads: int
) -> dict[str, Any]:
    rapt.set_num_threads(threads)
    device, shape, dtype, form = (
        open_device(place),
        Shape(**sizes),
        DTYPES[dtype_name],
        Form("bhsd"),
    )
    library = assemble([], [dtype_name], threads, backend, device=device).rapt
    # Kernels are compiled for a head size, so no other size compiles the shape's own.
    opening = Shape("opening", 1, 1, 1, 128, 128, 64 if shape.head_size > 64 else 128, causal=False)
    inputs = make_inputs(shape, dtype)
    first, second = (library.bind(x, form).attend for x in (make_inputs(opening, dtype), inputs))

    seconds, outputs = [], []
    for attend in (first, second, second):
        device.wait()
        start = time.perf_counter()
        outputs.append(attend())
        device.wait()
        seconds.append(time.perf_counter() - start)

    output = inputs.restore(form, library.arrays.unwrap(outputs[1], dtype))
    fault = Expected(inputs).fault_in(output)
    return {"backend": library.backend_for(inputs), "seconds": seconds, "fault": fault}


if __name__ == "__main__":
    print(json.dumps(measure(**json.loads(sys.argv[1]))))
