"""Trials that change or measure a whole process, and so are run in one of their own."""

import ctypes
import gc
import os
import resource
import sys

import numpy as np

import rapt
from rapt._cli.bench.children import status_bytes
from support.workloads import workloads

_AGREED = 42  # No exit status that an exception could give.


class _HeapInfo(ctypes.Structure):
    """glibc's mallinfo2."""

    _fields_ = [("counts", ctypes.c_size_t * 10)]


def _memory():
    """The C heap's bytes in use, and Python's blocks. Resident memory would hide a slow leak."""
    gc.collect()
    # Python keeps the names of the last few thousand attributes that were looked up.
    getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
    info = ctypes.CFUNCTYPE(_HeapInfo)(("mallinfo2", ctypes.CDLL(None)))()
    mapped, in_use = info.counts[4], info.counts[7]
    return np.array([mapped + in_use, sys.getallocatedblocks()])


def growth_over(calls):
    """For each workload, what that many calls add to `_memory` once the caches are warm."""

    def repeat(run, times):
        for _ in range(times):
            run()

    growth, runs = {}, workloads(length=16, dim=8)
    gc.freeze()  # Or each collection would walk the whole of PyTorch.
    for name, run in runs.items():
        repeat(run, 200)
        before = _memory()
        repeat(run, calls)
        growth[name] = (_memory() - before).tolist()
    return growth


def refusals_under_a_cap():
    """How often each workload failed as the cap on memory rose, before it gave its result."""
    step, refusals = 256 * 1024, {}
    limits = resource.getrlimit(resource.RLIMIT_AS)
    for name, run in workloads(length=8192, dim=32).items():
        expected, result, refusals[name] = run(), None, 0
        while result is None:
            cap = status_bytes("VmSize") + refusals[name] * step
            resource.setrlimit(resource.RLIMIT_AS, (cap, limits[1]))
            try:
                result = run()
            except MemoryError:
                refusals[name] += 1
            finally:
                resource.setrlimit(resource.RLIMIT_AS, limits)
        assert np.array_equal(result, expected), name
    return refusals


def agrees_after_a_fork():
    rapt.set_num_threads(3)
    runs = workloads(length=600, dim=32).values()
    expected = [run() for run in runs]
    if (child := os.fork()) == 0:
        agree = all(np.array_equal(run(), x) for run, x in zip(runs, expected, strict=True))
        os._exit(_AGREED if agree else 0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == _AGREED
