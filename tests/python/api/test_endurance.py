"""Every entry point, called very often, short of memory, from many threads and after a fork."""

import json
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from support.processes import DEADLINE_SECONDS, run_python
from support.workloads import workloads

needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="asks glibc's allocator")


def trial(call, **settings):
    source = f"""
        import json, sys
        sys.path.insert(0, {str(Path(__file__).parents[1])!r})
        from support import endurance
        print(json.dumps(endurance.{call}))
    """
    return json.loads(run_python(source, **settings))


@needs_glibc
def test_calls_do_not_grow_memory(request):
    calls = request.config.getoption("--repeated-calls")
    growth = trial(f"growth_over({calls})", deadline_seconds=DEADLINE_SECONDS + calls / 10)
    print(f"Heap bytes and Python blocks gained in {calls} calls of each: {growth}")
    # The least leak, of 32 bytes or one block a call, passes these limits within 600 calls.
    assert {name: x for name, x in growth.items() if x[0] > 16_384 or x[1] > 50} == {}


@needs_glibc
def test_running_out_of_memory_is_an_exception_and_spoils_nothing():
    # Freed memory must go back to the system, or a call could live on what the last one left.
    refusals = trial("refusals_under_a_cap()", MALLOC_MMAP_THRESHOLD_="65536", MALLOC_ARENA_MAX="1")
    print(f"Caps that were too low: {refusals}")
    assert min(refusals[name] for name in ("numpy", "packed", "training", "paged")) >= 4


def test_a_forked_child_gets_the_same_results():
    assert trial("agrees_after_a_fork()")


def test_many_threads_at_once_get_the_results_of_one():
    runs = list(workloads(length=300, dim=32).values())
    expected = [run() for run in runs]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda run: run(), runs * 8))
    for result, wanted in zip(results, expected * 8, strict=True):
        assert np.array_equal(result, wanted)
