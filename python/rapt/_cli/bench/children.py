"""Measurements that need a process which has done nothing else: memory, and first calls."""

import ctypes
import gc
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import rapt
from rapt._cli.bench import check
from rapt._cli.bench.contenders import RAPT, Arrays, Contender, Rapt
from rapt._cli.bench.inputs import BHSD, Inputs
from rapt._cli.bench.lineup import assemble, load_peer, open_device
from rapt._cli.bench.problems import FIRST_CALL, DType, Shape
from rapt._cli.bench.report import FirstCallResult, FirstCalls, MemoryResult
from rapt._cli.bench.timing import CPU

_Result = TypeVar("_Result")

_CHILD = """
import pickle, sys, rapt
rapt.set_num_threads(int(sys.argv[1]))
pickle.dump(pickle.load(sys.stdin.buffer)(), sys.stdout.buffer)
"""
# glibc then returns each large block to the system when it is freed. Otherwise a call could reuse
# memory that is still resident from making the inputs, and seem to need none.
_EAGER_FREE = {"MALLOC_MMAP_THRESHOLD_": str(2**16)}
# A first call loads code and checks the kernels, at a cost that no later call has.
_WARM_UP = Shape("warm-up", 1, 1, 1, 16, 16, 16, causal=False)


def _in_child(measure: Callable[[], _Result], subject: str, settings: dict[str, str]) -> _Result:
    child = subprocess.run(
        [sys.executable, "-c", _CHILD, str(rapt.get_num_threads())],
        input=pickle.dumps(measure),
        env=os.environ | settings,
        capture_output=True,
        check=False,
    )
    if child.returncode != 0:
        reason = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        reason = reason or f"exit status {child.returncode}"
        raise rapt.Error(f"measuring {subject} failed: {reason}")
    result: _Result = pickle.loads(child.stdout)
    return result


def status_bytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def peak_bytes() -> int:
    return status_bytes("VmHWM")


def restart_peak() -> int:
    """Lower the recorded peak to the present size, and return that."""
    Path("/proc/self/clear_refs").write_text("5")
    return peak_bytes()


def _shortened(shape: Shape) -> Shape:
    return replace(shape, q_len=_WARM_UP.q_len, kv_len=_WARM_UP.kv_len)


def training_memory(own: Rapt, shape: Shape, dtype: DType) -> MemoryResult:
    measure = partial(_training_memory, own, shape, dtype)
    return _in_child(measure, f"the memory of '{shape.name}'", _EAGER_FREE)


def _training_memory(own: Rapt, shape: Shape, dtype: DType) -> MemoryResult:
    from rapt._cli.bench.pytorch import Graph, jvp_call

    def added(run: Callable[[], _Result], start: int, results_bytes: int) -> tuple[_Result, int]:
        restart_peak()
        result = run()
        # A small result may land in pages that were resident already.
        return result, max(peak_bytes() - start - results_bytes, 0)

    for inputs in (Inputs(_WARM_UP, dtype), Inputs(shape, dtype)):
        output_bytes = inputs.q.nbytes
        gradients_bytes = output_bytes + inputs.k.nbytes + inputs.v.nbytes
        jvp = jvp_call(own, inputs, BHSD)
        tangent, jvp_bytes = added(jvp.run, restart_peak(), 2 * output_bytes)

        graph = Graph(own, inputs, BHSD)
        grad_out = graph.like_output(check.sparse_grad_out(inputs))
        tangents = own.bind(inputs.tangents, BHSD).arrays
        start = restart_peak()
        output, forward_bytes = added(graph.forward, start, output_bytes)
        backward = partial(graph.backward, output, grad_out)
        first, backward_bytes = added(backward, start, output_bytes + gradients_bytes)
        # The first gradients are still held, and this makes them again beside the second ones.
        twice = partial(graph.backward_twice, output, grad_out, tangents)
        second, penalty_bytes = added(twice, start, output_bytes + 3 * gradients_bytes)
    fault = (
        check.gradient_judge(inputs)(graph.restore(first))
        or check.gradient_judge(inputs, of_tangent=True)(graph.restore(second))
        or check.output_judge(inputs, of_tangent=True)(
            inputs.restore(own.arrays.unwrap(tangent, dtype))
        )
    )
    sizes = forward_bytes, backward_bytes, jvp_bytes, penalty_bytes
    return MemoryResult(shape, dtype.name, own.backend_for(inputs), *sizes, fault)


def mask_memory(shape: Shape) -> int:
    return _in_child(partial(_mask_memory, shape), f"the memory of '{shape.name}'", _EAGER_FREE)


def _mask_memory(shape: Shape) -> int:
    for each in (_shortened(shape), shape):
        build = Rapt(Arrays(), None).mask_spellings(each)["block_mask"]().run
        start = restart_peak()
        build()
    return peak_bytes() - start


def sweep_memory(
    contender: Contender, dtype: DType, spellings: dict[Shape, str]
) -> dict[Shape, int]:
    """One contender's peak memory on each shape, in the spelling that is given for it.

    A process for each length would spend minutes on imports and compiling. In its place, whatever
    a call leaves resident is charged to every later call, so a pool that served them cannot hide.
    """
    recipe = contender if contender.name == RAPT else contender.name
    measure = partial(_sweep_memory, recipe, dtype, spellings)
    # MKL's pool would keep the buffers of every shorter length, as would ONNX Runtime's arena.
    settings = _EAGER_FREE | {"MKL_DISABLE_FAST_MM": "1"}
    return _in_child(measure, f"the memory of {contender.name} in {dtype.name}", settings)


def _sweep_memory(
    contender: Contender | str, dtype: DType, spellings: dict[Shape, str]
) -> dict[Shape, int]:
    if isinstance(contender, str):
        contender = load_peer(contender, rapt.get_num_threads(), CPU, with_arena=False)
    contender.known_to_fit.update(spellings.items())  # Each has already run, to be timed.
    peaks: dict[Shape, int] = {}
    kept_bytes = 0
    for shape, spelling in spellings.items():
        if not peaks:
            contender.spellings(Inputs(_shortened(shape), dtype))[spelling]().run()
        run = contender.spellings(Inputs(shape, dtype))[spelling]().run
        compiled_before = _compilations()
        needed, kept = _watch(run)
        if _compilations() != compiled_before:  # The first figures were the compiler's.
            needed, kept = _watch(run)
        peaks[shape] = kept_bytes + needed
        kept_bytes += kept
    return peaks


def _compilations() -> int:
    """How many graphs `torch.compile` has compiled, found without importing it."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    return 0 if dynamo is None else int(dynamo.counters["stats"]["unique_graphs"])


def _watch(run: Callable[[], Any]) -> tuple[int, int]:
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
    return max(needed, 0), max(status_bytes("RssAnon") - data_before, 0)


def _release_free_memory() -> None:
    """glibc keeps the holes in its heap resident, where a call could reuse them unseen."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # musl has no such function.
        trim(ctypes.c_size_t(0))


def first_calls(shape: Shape, dtype: DType, backend: str | None, place: str) -> FirstCallResult:
    """The first process finds no compiled kernels, and the second finds those of the first."""
    measure = partial(_first_calls, shape, dtype, backend, place)
    with tempfile.TemporaryDirectory(prefix="rapt-bench-") as folder:
        # NVRTC may keep its own results in the driver's cache, and would then never be cold.
        settings = {"RAPT_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
        (chosen, cold, fault), (_, from_disk, later_fault) = (
            _in_child(measure, f"the first call of '{shape.name}'", settings) for _ in range(2)
        )
    return FirstCallResult(shape, dtype.name, chosen, cold, from_disk, fault or later_fault)


def _first_calls(
    shape: Shape, dtype: DType, backend: str | None, place: str
) -> tuple[str, FirstCalls, str | None]:
    device = open_device(place)
    own = assemble(device, [(FIRST_CALL, shape)], [], [dtype.name], backend).rapt
    # Kernels are compiled for a head size, so no other size compiles the shape's own.
    opening = Shape("opening", 1, 1, 1, 128, 128, 64 if shape.head_size > 64 else 128, causal=False)
    inputs = Inputs(shape, dtype)
    first, second = (own.bind(each, BHSD).attend for each in (Inputs(opening, dtype), inputs))
    seconds, outputs = [], []
    for attend in (first, second, second):
        device.wait()
        start = time.perf_counter()
        outputs.append(attend())
        device.wait()
        seconds.append(time.perf_counter() - start)
    fault = check.output_judge(inputs)(inputs.restore(own.arrays.unwrap(outputs[1], dtype)))
    return own.backend_for(inputs), FirstCalls(*seconds), fault
