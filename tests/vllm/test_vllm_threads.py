"""vLLM pins its worker's threads through OpenMP, and advises preloading Intel's runtime."""

import os
import sys
from pathlib import Path

import pytest

from support.processes import run_python

CPUS = sorted(os.sched_getaffinity(0))[:2]
LISTED = ",".join(map(str, CPUS))
BINDINGS = {
    "GCC": {"GOMP_CPU_AFFINITY": LISTED},
    "Intel": {
        "LD_PRELOAD": str(Path(sys.prefix, "lib", "libiomp5.so")),
        "KMP_AFFINITY": f"granularity=fine,explicit,proclist=[{LISTED}]",
    },
}
PROGRAM = """
    import os, torch, rapt

    q = torch.randn(4, 512, 8, 64).exp()
    threads = sorted(os.listdir("/proc/self/task"))
    assert len(os.sched_getaffinity(0)) == 1
    rapt.attention(q, q, q)
    assert sorted(os.listdir("/proc/self/task")) == threads
    print(rapt.get_num_threads())
"""


@pytest.mark.parametrize("runtime", BINDINGS)
def test_rapt_runs_on_all_of_a_workers_pinned_threads(runtime):
    printed = run_python(PROGRAM, OMP_NUM_THREADS=str(len(CPUS)), **BINDINGS[runtime])
    assert int(printed) == len(CPUS)
