"""The process that `sweep` starts: it prints one contender's peak memory at each length.

A process for each length would spend minutes on imports and compiling. In its place, whatever a
call leaves resident is charged to every later call, so a pool that served them cannot hide.
"""

import ctypes
import gc
import json
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import rapt
from rapt._cli.bench.contender import RAPT, Contender, MayStoreScores
from rapt._cli.bench.device import CPU
from rapt._cli.bench.dtypes import DTYPES
from rapt._cli.bench.inputs import Inputs, make_inputs
from rapt._cli.bench.lineup import PEERS, load_tensors
from rapt._cli.bench.memory import peak_bytes, restart_peak, status_bytes
from rapt._cli.bench.native import NumPyArrays, Rapt
from rapt._cli.bench.shapes import Shape

_WARM_UP_TOKENS = 16


def measure(
    name: str,
    dtype_name: str,
    calls: list[tuple[dict[str, Any], str]],
    arrays: str,
    backend: str | None,
    threads: int,
) -> list[int]:
    rapt.set_num_threads(threads)
    contender, dtype = _load(name, arrays, backend, threads), DTYPES[dtype_name]
    peaks: list[int] = []
    kept_bytes = 0
    for sizes, spelling in calls:
        shape = Shape(**sizes)
        if not peaks:  # A first call loads code and checks kernels, which no later call does.
            short = replace(shape, q_len=_WARM_UP_TOKENS, kv_len=_WARM_UP_TOKENS)
            _prepare(contender, make_inputs(short, dtype), spelling)()
        if isinstance(contender, MayStoreScores):
            contender.vouch_for(shape, spelling)  # It has already run, to be timed.
        run = _prepare(contender, make_inputs(shape, dtype), spelling)
        compiled_before = _compilations()
        needed, kept = _watch(run)
        if _compilations() != compiled_before:  # That was the compiler's memory.
            needed, kept = _watch(run)
        peaks.append(kept_bytes + needed)
        kept_bytes += kept
    return peaks


def _load(name: str, arrays: str, backend: str | None, threads: int) -> Contender:
    if name == RAPT:
        is_numpy = arrays == NumPyArrays.name
        return Rapt(NumPyArrays() if is_numpy else load_tensors(threads, CPU), backend)
    if name == "onnxruntime":
        from rapt._cli.bench.onnx_runtime import OnnxRuntime

        # Its arena would keep the workspace of every shorter length, and be charged for them all.
        return OnnxRuntime(threads, with_arena=False)
    return PEERS[name].load(name, threads, CPU)


def _prepare(contender: Contender, inputs: Inputs, spelling: str) -> Callable[[], object]:
    return {each.name: each for each in contender.spellings(inputs)}[spelling].prepare().run


def _compilations() -> int:
    """How many graphs `torch.compile` has compiled, found without importing it."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    return 0 if dynamo is None else int(dynamo.counters["stats"]["unique_graphs"])


def _watch(run: Callable[[], object]) -> tuple[int, int]:
    """The bytes that a call adds at its peak beyond its output, and those that it leaves behind."""
    gc.collect()
    _release_free_memory()
    data_before, code_before = status_bytes("RssAnon"), status_bytes("RssFile")
    start = restart_peak()
    # ONNX Runtime returns nothing: its output was resident beforehand.
    output_bytes = getattr(run(), "nbytes", 0)
    # Code is paged in as it first runs, and is no part of a call's needs.
    needed = peak_bytes() - start - output_bytes - (status_bytes("RssFile") - code_before)
    _release_free_memory()
    # A small output may land in pages that were resident already.
    return max(needed, 0), max(status_bytes("RssAnon") - data_before, 0)


def _release_free_memory() -> None:
    """glibc keeps the holes in its heap resident, where a call could reuse them unseen."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


if __name__ == "__main__":
    print(json.dumps(measure(**json.loads(sys.argv[1]))))
