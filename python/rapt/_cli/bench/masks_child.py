"""The process that `masks` starts: it builds one mask, and prints the bytes that this took."""

import json
import sys
from dataclasses import replace
from typing import Any

import rapt
from rapt._cli.bench.memory import peak_bytes, restart_peak
from rapt._cli.bench.native import NumPyArrays, Rapt
from rapt._cli.bench.shapes import Shape


def measure(sizes: dict[str, Any], threads: int) -> int:
    rapt.set_num_threads(threads)
    library, shape = Rapt(NumPyArrays(), backend=None), Shape(**sizes)
    library.mask_builder(replace(shape, q_len=16, kv_len=16))()  # A first call loads code.
    build = library.mask_builder(shape)
    start = restart_peak()
    build()
    return peak_bytes() - start


if __name__ == "__main__":
    print(json.dumps(measure(**json.loads(sys.argv[1]))))
