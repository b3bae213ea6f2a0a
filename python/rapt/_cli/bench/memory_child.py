"""The process that `memory` starts: it reads a request from its argument and prints the figures."""

import json
import sys
from typing import Any

import rapt
from rapt._cli.bench.check_gradients import ExpectedGradients, probe_gradient
from rapt._cli.bench.dtypes import DTYPES
from rapt._cli.bench.inputs import Form, Inputs, make_inputs
from rapt._cli.bench.memory import peak_bytes, restart_peak
from rapt._cli.bench.native import Rapt
from rapt._cli.bench.pytorch import Tensors
from rapt._cli.bench.shapes import Shape
from rapt._cli.bench.training import Graph

_WARM_UP = Shape("warm-up", 1, 1, 1, 16, 16, 16, causal=False)


def measure(
    sizes: dict[str, Any], dtype_name: str, backend: str | None, threads: int
) -> dict[str, Any]:
    rapt.set_num_threads(threads)
    library, dtype = Rapt(Tensors(threads), backend), DTYPES[dtype_name]
    # A first call loads code and checks the kernels, at a cost that no later call has.
    _train(library, make_inputs(_WARM_UP, dtype))
    return _train(library, make_inputs(Shape(**sizes), dtype))


def _train(library: Rapt, inputs: Inputs) -> dict[str, Any]:
    form = Form("bhsd")
    graph = Graph(library.bind(inputs, form), inputs, form)
    upstream = graph.upstream(probe_gradient(inputs))

    start = restart_peak()
    output = graph.forward()
    forward_bytes = peak_bytes() - start - output.nbytes
    restart_peak()
    gradients = graph.backward(output, upstream)
    backward_bytes = peak_bytes() - start - sum(x.nbytes for x in (output, *gradients))

    return {
        "backend": library.backend_for(inputs),
        # A small result may land in pages that were resident already.
        "forward_bytes": max(forward_bytes, 0),
        "backward_bytes": max(backward_bytes, 0),
        "fault": ExpectedGradients(inputs).fault_in(graph.restore(gradients)),
    }


if __name__ == "__main__":
    print(json.dumps(measure(**json.loads(sys.argv[1]))))
